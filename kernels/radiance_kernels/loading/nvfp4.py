"""Expand NVFP4 to BF16: E2M1 code x E4M3 block scale x global scale, in fp32, rounded once."""

import torch
import triton
import triton.language as tl

from radiance_kernels.common.registry import define_op
from radiance_kernels.common.support import interpreting

GROUP = 16  # values that share a block scale
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
BLOCK, WARPS = 128, 4  # the fastest of eight on an H100, all within 3%


@triton.jit
def _from_half_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def e2m1_as_half(code: tl.tensor) -> tl.tensor:
    """The low nibble's value, 2^14 too small."""
    return _from_half_bits((code & 7) << 9 | (code & 8) << 12)


@triton.jit
def _dequant_kernel(
    words: tl.tensor,
    block_scales: tl.tensor,
    global_scale: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    # One 32-bit word holds eight codes, which become one 16-byte store.
    first = tl.program_id(0).to(tl.int64) * BLOCK
    # Wider loads would leave words with other threads than store them, and cost a trip through shared memory.
    index, lane = tl.max_contiguous(tl.arange(0, BLOCK), 1)[:, None], tl.arange(0, 8)[None, :]
    inside = index < tl.minimum(count - first, BLOCK).to(tl.int32)
    code = tl.load(words + first + index, inside) >> (lane * 4)
    byte = tl.load(block_scales + first // 2 + index // 2, inside).to(tl.int32)
    # Both formats are read as fp16 bit patterns, which needs no FP8 hardware. That leaves the code
    # 2^14 and the scale 2^8 too small.
    value = e2m1_as_half(code)
    scale = _from_half_bits(tl.where(byte & 127 == 127, 0x7E00, (byte & 127) << 7 | (byte & 128) << 8))
    result = value * (scale * 4194304.0) * tl.load(global_scale).to(tl.float32)
    tl.store(out + first * 8 + index * 8 + lane, result.to(tl.bfloat16), inside)


def _check(packed: torch.Tensor, block_scale: torch.Tensor, global_scale: torch.Tensor) -> None:
    if packed.dtype != torch.uint8 or packed.ndim != 2 or packed.shape[1] % (GROUP // 2):
        raise ValueError(f"packed must be uint8 [R, 8C], not {packed.dtype} {list(packed.shape)}")
    shape = [packed.shape[0], packed.shape[1] * 2 // GROUP]
    if block_scale.dtype != torch.float8_e4m3fn or list(block_scale.shape) != shape:
        raise ValueError(
            f"block_scale must be float8_e4m3fn {shape}, not {block_scale.dtype} {list(block_scale.shape)}"
        )
    if global_scale.dtype != torch.float32 or global_scale.numel() != 1:
        raise ValueError(
            f"global_scale must be one float32, not {global_scale.dtype} {list(global_scale.shape)}"
        )


def _dequant_into(
    out: torch.Tensor, packed: torch.Tensor, block_scale: torch.Tensor, global_scale: torch.Tensor
) -> None:
    """`nvfp4_dequant` into a contiguous `out`, such as some rows of a larger table."""
    _check(packed, block_scale, global_scale)
    shape = [packed.shape[0], packed.shape[1] * 2]
    if out.dtype != torch.bfloat16 or list(out.shape) != shape or not out.is_contiguous():
        raise ValueError(f"out must be contiguous bfloat16 {shape}, not {out.dtype} {list(out.shape)}")
    if packed.is_cpu and not interpreting():
        out.copy_(nvfp4_dequant_reference(packed, block_scale, global_scale))
    elif packed.numel():
        flat = packed.contiguous().view(-1)
        words = (flat.clone() if flat.data_ptr() % 4 or flat.storage_offset() % 4 else flat).view(torch.int32)
        scales = block_scale.view(torch.uint8).contiguous()
        with torch.cuda.device(out.get_device()):  # Triton launches on the current device
            _dequant_kernel[(triton.cdiv(len(words), BLOCK),)](
                words, scales, global_scale.to(packed.device), out, len(words), BLOCK, num_warps=WARPS
            )


def _dequant(packed: torch.Tensor, block_scale: torch.Tensor, global_scale: torch.Tensor) -> torch.Tensor:
    """Expand `packed` uint8 [R, K/2], low nibble first, with `block_scale` [R, K/16] to bf16 [R, K]."""
    out = _output(packed, block_scale, global_scale)
    _dequant_into(out, packed, block_scale, global_scale)
    return out


def _output(packed: torch.Tensor, block_scale: torch.Tensor, global_scale: torch.Tensor) -> torch.Tensor:
    _check(packed, block_scale, global_scale)
    return packed.new_empty(packed.shape[0], packed.shape[1] * 2, dtype=torch.bfloat16)


_INPUTS = "Tensor packed, Tensor block_scale, Tensor global_scale"
nvfp4_dequant = define_op(f"nvfp4_dequant({_INPUTS}) -> Tensor", _dequant, _output)
nvfp4_dequant_into = define_op(
    f"nvfp4_dequant_into(Tensor(a!) out, {_INPUTS}) -> ()", _dequant_into, lambda *arguments: None
)


def nvfp4_dequant_reference(
    packed: torch.Tensor, block_scale: torch.Tensor, global_scale: torch.Tensor
) -> torch.Tensor:
    """`nvfp4_dequant` in plain torch."""
    _check(packed, block_scale, global_scale)
    table = torch.tensor([*E2M1, *(-value for value in E2M1)], dtype=torch.float32, device=packed.device)
    values = table[torch.stack((packed & 15, packed >> 4), dim=-1).flatten(1).long()]
    scales = block_scale.float().repeat_interleave(GROUP, dim=1)
    return (values * scales * global_scale.to(packed.device).reshape(())).bfloat16()
