"""The coarse pass: int8 activations times the 2- or 4-bit codes of a `CoarseCopy`, on the integer tensor cores."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from radiance_kernels.common import support
from radiance_kernels.common.checks import check_activation
from radiance_kernels.common.registry import define_op
from radiance_kernels.draft import coarse_copy

BYTES = tl.constexpr(coarse_copy.BYTES)
LEADING = tl.constexpr(coarse_copy.LEADING)
_TINY = tl.constexpr(1e-20)


class Tile(NamedTuple):
    tokens: int
    rows: int
    warps: int
    stages: int


# A batch uses the first tile that is large enough, or else the last. For one token on an H100, six tiles are
# within 2% of each other: see `benchmarks/draft_head.py --sweep`.
TILES = (Tile(8, 128, 4, 3), Tile(16, 128, 4, 3), Tile(32, 128, 4, 3), Tile(64, 128, 8, 2))


@triton.jit
def _to_int8(
    x: tl.tensor,
    q: tl.tensor,
    sums: tl.tensor,
    x_leading: tl.tensor | None,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    value = tl.load(x + token * stride + column, column < WIDTH, 0.0).to(tl.float32)
    value = tl.where(tl.abs(value) < float("inf"), value, 0.0)  # a batch's padding may hold anything
    coded = value if x_leading is None else tl.where(column < LEADING, 0.0, value)
    gain = 127.0 / tl.maximum(tl.max(tl.abs(coded)), _TINY)
    code = tl.floor(coded * gain + 0.5).to(tl.int32)
    if x_leading is not None:  # doubled, like the centred levels that the codes stand for
        tl.store(x_leading + token * LEADING + column, (2 * gain * value).to(tl.bfloat16), column < LEADING)
    tl.store(q + token * PADDED + column, code.to(tl.int8), column < PADDED)
    tl.store(sums + token, tl.sum(code))


@triton.jit
def _plane(packed: tl.tensor, SHIFT: tl.constexpr, BITS: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    if PTX:  # four weights at a time: left alone, the compiler takes each register apart into bytes
        return tl.inline_asm_elementwise(
            f"shr.u32 $0, $1, {SHIFT}; and.b32 $0, $0, {(2**BITS - 1) * 0x01010101};",
            "=r,r",
            [packed],
            tl.int8,
            is_pure=True,
            pack=4,
        )
    return (packed >> SHIFT) & (2**BITS - 1)


@triton.jit(do_not_specialize=["tokens"])
def _coarse_scores(
    q: tl.tensor,
    sums: tl.tensor,
    x_leading: tl.tensor | None,
    codes: tl.tensor,
    scales: tl.tensor,
    leading: tl.tensor | None,
    out: tl.tensor,
    tokens: tl.tensor,
    COUNT: tl.constexpr,
    BLOCKS: tl.constexpr,
    BITS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    PLANES: tl.constexpr = 8 // BITS
    groups = tl.cdiv(tokens, TOKENS)  # programs that read the same codes run together, and share them in L2
    token = tl.program_id(0) % groups * TOKENS + tl.arange(0, TOKENS)
    row = tl.program_id(0) // groups * ROWS + tl.arange(0, ROWS)
    byte, live = tl.arange(0, BYTES), token < tokens
    codes += tl.minimum(row, COUNT - 1)[:, None] * BYTES + byte[None, :]
    q += token[None, :] * (BLOCKS * PLANES * BYTES) + byte[:, None]
    # The weights are the left operand: that one may come from registers, and its side cannot be narrow.
    total = tl.zeros((ROWS, TOKENS), tl.int32)
    for _ in range(BLOCKS):
        packed = tl.load(codes)
        for plane in tl.static_range(PLANES):
            x = tl.load(q + plane * BYTES, live[None, :], 0)
            total = tl.dot(_plane(packed, plane * BITS, BITS, PTX), x, total, out_dtype=tl.int32)
        codes += COUNT * BYTES
        q += PLANES * BYTES
    # All loads come before their first use, so that the program waits for memory once.
    token_sum, scale = tl.load(sums + token, live, 0), tl.load(scales + row, row < COUNT)
    if leading is not None:
        column = tl.arange(0, LEADING)
        weights = tl.load(leading + tl.minimum(row, COUNT - 1)[:, None] * LEADING + column[None, :])
        states = tl.load(x_leading + token[None, :] * LEADING + column[:, None], live[None, :], 0.0)
    score = (2 * total - (2**BITS - 1) * token_sum[None, :]).to(tl.float32) * scale[:, None]
    if leading is not None:
        score += tl.dot(weights, states)
    out += token.to(tl.int64)[None, :] * COUNT + row[:, None]
    tl.store(out, score.to(tl.bfloat16), live[None, :] & (row < COUNT)[:, None])


def uses_ptx() -> bool:
    return not support.interpreting() and not torch.version.hip


def _output(x: Tensor, codes: Tensor, scales: Tensor, bits: int, leading: Tensor | None = None) -> Tensor:
    tokens, width = check_activation("x", x)
    if bits not in coarse_copy.STEPS:
        raise ValueError(f"bits must be 2 or 4, not {bits}")
    if scales.dtype != torch.float32 or scales.dim() != 1 or not scales.is_contiguous():
        raise ValueError(f"scales must be contiguous float32 [R], not {scales.dtype} {list(scales.shape)}")
    shape = [coarse_copy.blocks_of(width, bits), scales.shape[0], coarse_copy.BYTES]
    if codes.dtype != torch.int8 or list(codes.shape) != shape or not codes.is_contiguous():
        raise ValueError(f"codes must be contiguous int8 {shape}, not {codes.dtype} {list(codes.shape)}")
    if leading is not None:
        shape = [scales.shape[0], coarse_copy.LEADING]
        if leading.dtype != torch.bfloat16 or list(leading.shape) != shape or not leading.is_contiguous():
            raise ValueError(
                f"leading must be contiguous bfloat16 {shape}, not {leading.dtype} {list(leading.shape)}"
            )
        if width <= coarse_copy.LEADING:
            raise ValueError(
                f"with leading, x must have more than {coarse_copy.LEADING} columns, not {width}"
            )
    return x.new_empty(tokens, scales.shape[0], dtype=torch.bfloat16)


def _run(x: Tensor, codes: Tensor, scales: Tensor, bits: int, leading: Tensor | None = None) -> Tensor:
    """bf16 [M, R] that ranks the rows for whitened `x` [M, K]. Each token's scores have a unit of their own.

    With `leading` [R, 16], the first 16 columns of `x` multiply that instead of their codes.
    """
    out = _output(x, codes, scales, bits, leading)
    if not out.numel():
        return out
    (tokens, width), (blocks, count, _) = x.shape, codes.shape
    padded = blocks * coarse_copy.BYTES * 8 // bits
    q, sums = x.new_empty(tokens, padded, dtype=torch.int8), x.new_empty(tokens, dtype=torch.int32)
    x_leading = None if leading is None else leading.new_empty(tokens, coarse_copy.LEADING)
    tile = next((tile for tile in TILES if tokens <= tile.tokens), TILES[-1])
    ptx = uses_ptx()
    group = tile.tokens if ptx else max(tile.tokens, 16)  # AMD's matrix cores are 16 wide
    with torch.cuda.device(out.get_device()):  # Triton launches on the current device
        _to_int8[(tokens,)](
            x, q, sums, x_leading, x.stride(0), width, padded, triton.next_power_of_2(padded), num_warps=8
        )
        _coarse_scores[(triton.cdiv(tokens, group) * triton.cdiv(count, tile.rows),)](
            *(q, sums, x_leading, codes, scales, leading, out, tokens),
            *(count, blocks, bits, group, tile.rows, ptx),
            num_warps=tile.warps if ptx else group // 4,  # with fewer, AMD cards spill registers
            num_stages=tile.stages if ptx else 2,  # AMD cards have 64 KiB of shared memory
        )
    return out


coarse_scores = define_op(
    "coarse_scores(Tensor x, Tensor codes, Tensor scales, int bits, Tensor? leading=None) -> Tensor",
    _run,
    _output,
)


def coarse_scores_reference(
    x: Tensor, codes: Tensor, scales: Tensor, bits: int, leading: Tensor | None = None
) -> Tensor:
    """`coarse_scores` in plain torch."""
    _output(x, codes, scales, bits, leading)
    top, x = 2**bits - 1, x.float().nan_to_num(0, 0, 0)
    kept = 0 if leading is None else coarse_copy.LEADING
    gain = 127.0 / x[:, kept:].abs().amax(1, keepdim=True).clamp(min=_TINY.value)
    planes = torch.stack([(codes >> shift) & top for shift in range(0, 8, bits)], dim=2)
    levels = planes.transpose(0, 1).flatten(1)[:, kept : x.shape[1]]
    scores = (x[:, kept:] * gain + 0.5).floor() @ (2 * levels - top).float().T * scales
    if leading is not None:
        scores += (2 * gain * x[:, :kept]).bfloat16().float() @ leading.float().T
    return scores.bfloat16()
