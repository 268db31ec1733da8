"""fp32 device arithmetic, each function as a short NVIDIA sequence (`PTX`) and as portable Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def reciprocal(x: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """1 / x, to one unit in the last place."""
    if PTX:
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        result = 1.0 / x
    return result


@triton.jit
def divide(x: tl.tensor, divisor: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """x / divisor, rounded as a true division is, for a divisor that many elements share.

    Quotients of 16-bit values often land on an FP8 tie, where a bare `x * (1 / divisor)` picks the other
    code. One correction step on the exact remainder costs two instructions; a division costs about ten.
    """
    if PTX:
        inverse = reciprocal(divisor, PTX)
        estimate = x * inverse
        result = tl.fma(tl.fma(estimate, -divisor, x), inverse, estimate)
    else:
        result = tl.math.div_rn(x, divisor)
    return result


@triton.jit
def sigmoid(x: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    return reciprocal(1.0 + tl.exp2(x * -1.4426950408889634), PTX)


@triton.jit
def widen(x: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """`x` as fp32. The compiler's own unpacking of a bf16 pair takes three instructions instead of two."""
    if PTX and x.dtype == tl.bfloat16:
        unpack: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        result = tl.inline_asm_elementwise(unpack, "=r,=r,r", [x], tl.float32, True, 2)
    else:
        result = x.to(tl.float32)
    return result


@triton.jit
def round_to(x: tl.tensor, DTYPE: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """The nearest `DTYPE` value, still as fp32. What would overflow float16 stays as it is, for a quantiser."""
    if PTX and tl.bfloat16 == DTYPE:  # a bf16 pair whose low half is zero is that fp32 already
        result = tl.inline_asm_elementwise(
            "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,r", [x], tl.float32, True, 1
        )
    else:
        result = x.to(DTYPE).to(tl.float32)
        if tl.float16 == DTYPE:
            result = tl.where(tl.abs(result) == float("inf"), x, result)
    return result


def round_to_reference(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The torch twin of `round_to`."""
    rounded = x.to(dtype).float()
    return torch.where(rounded.isinf(), x, rounded) if dtype == torch.float16 else rounded
