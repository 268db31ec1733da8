"""An FP8 GEMM for a few tokens, on Hopper."""

from radiance_kernels.gemm.fp8.gemm import MOST_TOKENS, TOKEN_BUCKETS, fp8_gemm

__all__ = ["MOST_TOKENS", "TOKEN_BUCKETS", "fp8_gemm"]
