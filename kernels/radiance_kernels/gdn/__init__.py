"""A decode step of a gated delta net: the short convolution, then the delta rule."""

from radiance_kernels.gdn.decode import MOST_TOKENS, Cache, Parameters, Requests, gdn_decode

__all__ = ["MOST_TOKENS", "Cache", "Parameters", "Requests", "gdn_decode"]
