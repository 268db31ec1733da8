"""An FP8 GEMM for a few tokens, with a scale for each row or for the whole."""

from radiance_kernels.gemm.fp8.gemm import MOST_TOKENS, TOKEN_BUCKETS, Fp8Gemm, fp8_gemm

__all__ = ["MOST_TOKENS", "TOKEN_BUCKETS", "Fp8Gemm", "fp8_gemm"]
