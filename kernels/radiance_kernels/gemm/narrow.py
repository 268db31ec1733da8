"""A narrow 16-bit GEMM that runs beside a wide one of ours, on the same stream.

The wide GEMM lets the next kernel start only after its own inputs are complete. So this one reads its input
without waiting, and waits at its end instead, which keeps later kernels behind both.

The wide GEMM also keeps the memory's queues full, so each dependent load takes microseconds. To need few of them,
a program takes few rows and tokens, and fills its tile with slices of their K. Only the products of matching
slices count.
"""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from radiance_kernels.common.checks import check_activation
from radiance_kernels.common.launch import RELEASE_FIRST, target_of

_TILE, _DEPTH, _FEW_TOKENS = 16, 256, 16
_FEW, _MANY = (4, 4), (2, 3)  # slices and stages
TOKEN_BUCKETS = (1, _FEW_TOKENS + 1)  # one token count for each variant


@triton.jit(do_not_specialize=["tokens"])
def _narrow_gemm(
    out: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    SLICES: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A slice has `length` columns."""
    if OVERLAP:
        gdc_launch_dependents()
    OWN: tl.constexpr = TILE // SLICES
    first_token, first_row, line = (
        tl.program_id(0).to(tl.int64) * OWN,
        tl.program_id(1) * OWN,
        tl.arange(0, TILE),
    )
    token, row, part = (
        (first_token + line // SLICES)[:, None],
        (first_row + line // SLICES)[None, :],
        line % SLICES,
    )
    x += token * x_stride + part[:, None] * length
    weight += (row * SLICES + part[None, :]) * length
    total = tl.zeros((TILE, TILE), tl.float32)
    for step in range(tl.cdiv(length, DEPTH)):
        column = step * DEPTH + tl.arange(0, DEPTH)
        a = tl.load(x + column[None, :], (token < tokens) & (column < length)[None, :], 0.0)
        b = tl.load(weight + column[:, None], (row < rows) & (column < length)[:, None], 0.0)
        total = tl.dot(a, b, total)
    total = tl.where(part[:, None] == part[None, :], total, 0.0).reshape(OWN, SLICES, OWN, SLICES)
    result = tl.sum(tl.sum(total, 3), 1).to(out.dtype.element_ty)
    token, row = first_token + tl.arange(0, OWN)[:, None], first_row + tl.arange(0, OWN)[None, :]
    tl.store(out + token * rows + row, result, (token < tokens) & (row < rows))
    if OVERLAP:
        gdc_wait()


def narrow_gemm_beside(wide: Callable[[], Tensor], x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """`wide()` and `x @ weight.T`. `x` must have been written by a kernel launched before `wide` is called."""
    tokens, depth = check_activation("x", x)
    if weight.dtype != x.dtype or weight.shape[1:] != (depth,) or not weight.is_contiguous():
        raise ValueError(
            f"weight must be a contiguous {x.dtype} [N, {depth}], not {weight.dtype} {list(weight.shape)}"
        )
    overlap = target_of(x.device).pdl == RELEASE_FIRST
    out = x.new_empty((tokens, len(weight)))  # first, or it could be memory that the wide GEMM still uses
    result = wide()
    slices, stages = _FEW if tokens <= _FEW_TOKENS else _MANY
    slices = math.gcd(slices, depth)
    if tokens:
        with torch.cuda.device(x.get_device()):  # Triton launches on the current device; -1 does nothing
            _narrow_gemm[triton.cdiv(tokens * slices, _TILE), triton.cdiv(len(weight) * slices, _TILE)](
                *(
                    out,
                    x,
                    x.stride(0),
                    weight,
                    tokens,
                    len(weight),
                    depth // slices,
                    slices,
                    _TILE,
                    _DEPTH,
                    overlap,
                ),
                num_warps=2,
                num_stages=stages,
                **({"launch_pdl": True} if overlap else {}),
            )
    return result, out


def narrow_gemm_beside_reference(
    wide: Callable[[], Tensor], x: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    """The torch twin of `narrow_gemm_beside`, in float64."""
    return wide(), (x.double() @ weight.double().T).to(x.dtype)
