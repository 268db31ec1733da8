"""INT4, NVFP4 and MXFP4 weights times 16-bit activations."""

from radiance_kernels.gemm.w4a16 import plans
from radiance_kernels.gemm.w4a16.gemm import W4A16Gemm, w4a16_gemm
from radiance_kernels.gemm.w4a16.layout import Weights, dequantise
from radiance_kernels.gemm.w4a16.packing import UnpackableError, pack_int4, pack_mxfp4, pack_nvfp4

__all__ = [
    "UnpackableError",
    "W4A16Gemm",
    "Weights",
    "dequantise",
    "pack_int4",
    "pack_mxfp4",
    "pack_nvfp4",
    "plans",
    "w4a16_gemm",
]
