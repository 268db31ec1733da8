"""BF16 weights in 12.2 bits, without loss, and their GEMM."""

from radiance_kernels.gemm.packed_bf16.gemm import PackedGemm, packed_bf16_gemm, packed_bf16_rows
from radiance_kernels.gemm.packed_bf16.layout import Packed, TooManyExceptions, pack, unpackable
from radiance_kernels.gemm.packed_bf16.portable import unpack

__all__ = [
    "Packed",
    "PackedGemm",
    "TooManyExceptions",
    "pack",
    "packed_bf16_gemm",
    "packed_bf16_rows",
    "unpack",
    "unpackable",
]
