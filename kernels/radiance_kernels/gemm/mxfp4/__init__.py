"""The W4A8 GEMM and its weight layouts.

From a checkpoint's uint8 codes [N, K / 2] and exponents [N, K / 32]:

    weights = Weights(codes, exponents)
    if reads_packed(codes.device) and not unpackable(codes, exponents):
        weights = pack(codes, exponents)
    y = mxfp4_gemm(*gate_mul_quant(x, None), weights, bias, rows=len(codes))
"""

from radiance_kernels.gemm.mxfp4.gemm import Mxfp4Gemm, mxfp4_gemm, reads_packed
from radiance_kernels.gemm.mxfp4.layout import (
    Weights,
    dequantise,
    pack,
    rounded_to_span,
    unfoldable,
    unpackable,
)

__all__ = [
    "Mxfp4Gemm",
    "Weights",
    "dequantise",
    "mxfp4_gemm",
    "pack",
    "reads_packed",
    "rounded_to_span",
    "unfoldable",
    "unpackable",
]
