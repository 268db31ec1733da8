"""An FP8 GEMM for a few tokens, with a scale for each 128 x 128 block of the weights."""

from radiance_kernels.gemm.block_fp8.gemm import BlockFp8Gemm, block_fp8_gemm

__all__ = ["BlockFp8Gemm", "block_fp8_gemm"]
