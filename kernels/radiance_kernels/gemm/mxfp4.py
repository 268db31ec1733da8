"""MXFP4 weights times per-token FP8 activations, as an op.

From a checkpoint's uint8 codes [N, K / 2] and exponents [N, K / 32]:

    weights = Weights(codes, exponents)
    if reads_packed(codes.device) and not unpackable(codes, exponents):
        weights = pack(codes, exponents)
    y = mxfp4_gemm(*gate_mul_quant(x, None), weights, bias, rows=len(codes))
"""

import torch
from torch import Tensor

from radiance_kernels.formats.mxfp4 import Mxfp4, Weights, pack, reads_packed, unpackable
from radiance_kernels.gemm.ops import define_gemm, gemm_reference

__all__ = ["Weights", "mxfp4_gemm", "mxfp4_gemm_reference", "pack", "reads_packed", "unpackable"]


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
    return _op(q, scale, bias, dtype, rows, *weights)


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
    return gemm_reference(Mxfp4(weights, rows), q, scale, bias).to(dtype)


_op = define_gemm(
    "mxfp4_gemm",
    "int? rows, Tensor codes, Tensor exponents, Tensor? row_scale",
    lambda rows, *parts: Mxfp4(Weights(*parts), rows),
)
