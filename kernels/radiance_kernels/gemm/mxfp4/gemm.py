"""MXFP4 weights times per-token FP8 activations."""

import torch
from torch import Tensor

from radiance_kernels.common.launch import for_tma, target_of
from radiance_kernels.common.registry import define_op
from radiance_kernels.common.support import is_hopper
from radiance_kernels.gemm.mxfp4 import layout, plans, portable
from radiance_kernels.gemm.mxfp4.layout import Weights


def mxfp4_gemm(
    q: Tensor,
    scale: Tensor,
    weights: Weights,
    bias: Tensor | None = None,
    *,
    rows: int | None = None,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """`(q * scale) @ weights.T + bias`, as [M, N]. `rows` gives N where packing has padded it."""
    return _op(q, scale, *weights, bias, len(weights.codes) if rows is None else rows, dtype)


def mxfp4_gemm_reference(
    q: Tensor,
    scale: Tensor,
    weights: Weights,
    bias: Tensor | None = None,
    *,
    rows: int | None = None,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """The torch twin of `mxfp4_gemm`, in float64."""
    product = (q.double() * scale) @ layout.dequantise(weights)[:rows].T
    return (product if bias is None else product + bias).to(dtype)


def reads_packed(device: torch.device) -> bool:
    """Whether `mxfp4_gemm` takes packed weights on `device`. It takes the checkpoint's layout everywhere."""
    return is_hopper(device)


def token_buckets(weights: Weights) -> tuple[int, ...]:
    """One token count for each variant: after a call with each, no other count compiles anything."""
    if weights.row_scale is None:
        return portable.TOKEN_BUCKETS
    limits = [row.tokens for row in plans.rows_for(len(weights.codes), weights.depth)]
    return (1, *(limit + 1 for limit in limits[:-1]))


def _allocate(
    q: Tensor,
    scale: Tensor,
    codes: Tensor,
    exponents: Tensor,
    row_scale: Tensor | None,
    bias: Tensor | None,
    rows: int,
    dtype: torch.dtype,
) -> Tensor:
    weights = Weights(codes, exponents, row_scale)
    layout.check(weights)
    if q.dtype != torch.float8_e4m3fn or scale.dtype != torch.float32:
        raise TypeError(f"q and scale must be float8_e4m3fn and float32, not {q.dtype} and {scale.dtype}")
    if dtype not in (torch.bfloat16, torch.float16):
        raise TypeError(f"dtype must be bfloat16 or float16, not {dtype}")
    if q.dim() != 2 or q.shape[1] != weights.depth or scale.shape != (q.shape[0], 1):
        shapes = f"{list(q.shape)} and {list(scale.shape)}"
        raise ValueError(f"q and scale must be [M, {weights.depth}] and [M, 1], not {shapes}")
    if not 0 <= len(codes) - rows < (1 if row_scale is None else layout.TILE_ROWS):
        raise ValueError(f"rows is {rows}, but the weights have {len(codes)}")
    if bias is not None and (bias.shape != (rows,) or bias.dtype != dtype):
        raise ValueError(f"bias must be {dtype} [{rows}], not {bias.dtype} {list(bias.shape)}")
    if any(part is not None and part.device != q.device for part in (scale, *weights, bias)):
        raise ValueError(f"q is on {q.device}, and so must the scale, the weights and the bias be")
    return q.new_empty((q.shape[0], rows), dtype=dtype)


def _run(
    q: Tensor,
    scale: Tensor,
    codes: Tensor,
    exponents: Tensor,
    row_scale: Tensor | None,
    bias: Tensor | None,
    rows: int,
    dtype: torch.dtype,
) -> Tensor:
    out = _allocate(q, scale, codes, exponents, row_scale, bias, rows, dtype)
    target_of(q.device)  # raises if the device cannot run the kernels
    if not len(q):
        return out
    q = for_tma(q)
    inputs = (
        q,
        scale.contiguous(),
        Weights(codes, exponents, row_scale),
        bias if bias is None else bias.contiguous(),
    )
    with torch.cuda.device(q.get_device()):  # Triton launches on the current device; -1 does nothing
        if row_scale is None:
            portable.multiply(out, *inputs)
            return out
        if not reads_packed(q.device):
            raise ValueError(f"packed weights need a Hopper card, which {q.device} is not")
        from radiance_kernels.gemm.mxfp4 import expanded, hopper  # Gluon is slow to import

        row = plans.row_for(len(q), len(codes), q.shape[1])
        if row.expand and dtype == torch.bfloat16 and rows == len(codes):
            del out
            return expanded.multiply(*inputs)
        hopper.multiply(out, *inputs, row.plan)
    return out


_op = define_op(
    "mxfp4_gemm(Tensor q, Tensor scale, Tensor codes, Tensor exponents, Tensor? row_scale, Tensor? bias,"
    " int rows, ScalarType dtype) -> Tensor",
    _run,
    _allocate,
)
