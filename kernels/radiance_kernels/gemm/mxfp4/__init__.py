"""The W4A8 GEMM and its weight layouts."""

from radiance_kernels.gemm.mxfp4.gemm import Mxfp4Gemm, mxfp4_gemm, reads_packed, token_buckets
from radiance_kernels.gemm.mxfp4.layout import Weights, dequantise, pack, unfoldable, unpackable
from radiance_kernels.gemm.mxfp4.plans import speed_up

__all__ = [
    "Mxfp4Gemm",
    "Weights",
    "dequantise",
    "mxfp4_gemm",
    "pack",
    "reads_packed",
    "speed_up",
    "token_buckets",
    "unfoldable",
    "unpackable",
]
