"""Routed experts in INT4, NVFP4 and MXFP4, with 16-bit activations. They use the decoders of `gemm.w4a16`."""

from radiance_kernels.moe.four_bit.weights import FourBitExperts, pack_experts

__all__ = ["FourBitExperts", "pack_experts"]
