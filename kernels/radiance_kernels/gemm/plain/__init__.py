"""A GEMM for a few tokens, whose weights have 16 bits like its activations and stay as they are stored."""

from radiance_kernels.gemm.plain.gemm import MOST_TOKENS, PlainGemm, why_unfit

__all__ = ["MOST_TOKENS", "PlainGemm", "why_unfit"]
