"""Which calls take our GEMM."""

import torch
from torch import Tensor

from radiance_hooks import fired
from radiance_hooks.hooks.fp8_gemm import HOOK
from radiance_kernels.gemm import fp8


class FewTokens:
    def takes(self, q: Tensor) -> bool:
        """Outside a graph the host sets the pace, and CUTLASS is quicker to launch."""
        return len(q) <= fp8.MOST_TOKENS and torch.cuda.is_current_stream_capturing()

    def multiply(
        self,
        q: Tensor,
        scale: Tensor,
        weight: Tensor,
        weight_scale: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        """`weight` is [K, N], as vLLM holds it."""
        fired(HOOK)
        return fp8.fp8_gemm(q, scale, weight.T, weight_scale, bias, dtype=dtype)
