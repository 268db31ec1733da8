"""Triton's interpreter cannot run inline PTX, so this evaluates the 4-bit decoders' instructions with torch."""

import re

import pytest
import torch

from radiance_kernels.formats import w4a16
from radiance_kernels.formats.w4a16 import instructions

both_types = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])


def evaluate(ptx, dtype, *inputs):
    """Registers are int64 tensors. Returns the four outputs as [word, register, half]."""
    held = {f"${4 + i}": value.long() & 0xFFFFFFFF for i, value in enumerate(inputs)}

    def halves(value):
        return value.int().contiguous()[:, None].view(dtype)

    def read(name):
        if name.startswith("{"):
            low, high = map(read, name.strip("{}").split(", "))
            return low | high << 16
        return held[name] if name in held else int(name, 0)

    def select_bytes(a, b, selector):
        return sum(
            (((a, b)[selector >> 4 * i + 2 & 1] >> 8 * (selector >> 4 * i & 3)) & 255) << 8 * i
            for i in range(4)
        )

    def fused(a, b, c):
        a, b, c = (halves(torch.as_tensor(part).reshape(-1)).double() for part in (a, b, c))
        return (a * b + c).to(dtype).view(torch.int32)[:, 0].long()

    kind = "bf16x2" if dtype == torch.bfloat16 else "f16x2"
    operations = {
        "mov.b32": lambda a: a,
        "and.b32": lambda a, b: a & b,
        "shl.b32": lambda a, b: a << b,
        "shr.u32": lambda a, b: a >> b,
        "mul.lo.u32": lambda a, b: a * b,
        "mad.lo.u32": lambda a, b, c: a * b + c,
        "lop3.b32": lambda a, b, c, table: {0xF0 & 0xCC | 0xAA: a & b | c}[table],
        "prmt.b32": select_bytes,
        f"fma.rn.{kind}": fused,
        f"sub.rn.{kind}": lambda a, b: (halves(a) - halves(b)).view(torch.int32)[:, 0].long(),
        f"mul.rn.{kind}": lambda a, b: (halves(a) * halves(b)).view(torch.int32)[:, 0].long(),
    }
    for name, rest in re.findall(r"^(\w\S+) (.*);$", ptx, re.MULTILINE):
        target, *sources = re.findall(r"\{.*?\}|[^, ]+", rest)
        value = operations[name](*map(read, sources)) & 0xFFFFFFFF
        if target.startswith("{"):
            held.update(zip(target.strip("{}").split(", "), (value & 0xFFFF, value >> 16), strict=True))
        else:
            held[target] = value
    return torch.stack([halves(held[f"${i}"]) for i in range(4)], 1)


def as_wgmma_reads(registers):
    """The 16 by 64 tiles that words in the order r, t, 16 columns stand for, by the PTX manual's figure."""
    tiles = registers.view(-1, 8, 4, 4, 4, 2)
    matrix = tiles.new_empty(len(tiles), 16, 64)
    for r, t, step, register, half in torch.ones(tiles.shape[1:]).nonzero().tolist():
        row, column = r + register % 2 * 8, 16 * step + register // 2 * 8 + 2 * t + half
        matrix[:, row, column] = tiles[:, r, t, step, register, half]
    return matrix.flatten(0, 1).double()


def for_each_word(pairs, groups):
    return pairs.view(-1, 8, 1, groups).expand(-1, 8, 4, groups).repeat_interleave(4 // groups, 3).flatten()


def draw(*shape, high=256):
    return torch.randint(high, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(shape[1]))


@both_types
@pytest.mark.parametrize("by_fma", [False, True])
def test_int4(dtype, by_fma):
    scales = torch.randn(1024, 2, generator=torch.Generator().manual_seed(0)).to(dtype)
    weights = w4a16.pack_int4(draw(1024, 32).view(torch.int32), scales, draw(128, 8).view(torch.int32))
    pairs = for_each_word(weights.scales.view(torch.int32), 2), for_each_word(weights.zeros, 2)
    registers = evaluate(
        instructions.int4(dtype == torch.bfloat16, by_fma), dtype, weights.codes.flatten(), *pairs
    )
    assert torch.equal(as_wgmma_reads(registers), w4a16.dequantise(weights))


@both_types
@pytest.mark.parametrize("by_fma", [False, True])
def test_nvfp4(dtype, by_fma):
    scales = draw(1024, 4, high=0x7F)
    assert len(scales.unique()) == 0x7F
    weights = w4a16.pack_nvfp4(draw(1024, 32), scales.view(torch.float8_e4m3fn), torch.ones(1))
    pairs = for_each_word(weights.scales.view(torch.int16), 4)
    registers = evaluate(
        instructions.nvfp4(dtype == torch.bfloat16, by_fma), dtype, weights.codes.flatten(), pairs
    )
    assert torch.equal(as_wgmma_reads(registers) * weights.row_scale[:, None], w4a16.dequantise(weights))
