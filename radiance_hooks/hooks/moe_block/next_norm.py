"""The experts' sum, in one launch with the next layer's norm, which `fused_quant` has set up.

The sum is still written, so whatever else reads a layer's result finds it. Only a change in place would go unnoticed.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from radiance_hooks import fired
from radiance_hooks.hooks.moe_block import HOOK
from radiance_hooks.toolkit import checks, numerics
from radiance_hooks.toolkit.wrapping import has_forward_hooks
from radiance_kernels import TOKEN_BUCKETS
from radiance_kernels.moe.weights import Router
from radiance_kernels.producers.add_rms import Terms


class NextNorm:
    """It takes the place of the norm's producer. The modules `between` see the sum before the norm does."""

    def __init__(self, norm: Any, between: Sequence[Any]) -> None:
        self._norm, self._producer, self._between = norm, norm.radiance_norm, between
        self._ready: tuple[Tensor, Tensor, Any] | None = None

    def may_run_ahead(self) -> bool:
        return not has_forward_hooks(self._between)

    def run_ahead(self, residual: Tensor, out: Tensor, terms: Terms) -> None:
        fired(HOOK, site="sum")
        self._ready = out, residual, self._producer.produce(self._norm, out, residual, terms)

    def produce(self, norm: Any, x: Tensor, residual: Tensor | None) -> Any:
        ready, self._ready = self._ready, None
        if ready is not None and ready[0].data_ptr() == x.data_ptr() and ready[1] is residual:
            return ready[2]
        return self._producer.produce(norm, x, residual)

    def check(self, router: Router) -> None:
        """Compares the fused launch with the same norm run on the finished sum. Raises `KernelError`."""
        like, sizes, producer = router.weight, router.sizes, self._producer

        def results(x: Tensor, residual: Tensor, terms: Terms | None) -> list[Tensor]:
            normed, total = producer.produce(self._norm, x, residual, terms)
            if not isinstance(normed, Tensor):
                normed = numerics.dequantised(normed.data, normed.scale)
            return [x, total, normed]

        def compare() -> None:
            draw = numerics.normal(like.device)
            for tokens in (start + 2 for start in TOKEN_BUCKETS):
                parts, residual = (
                    draw(tokens, *rest, like.shape[1]).to(like.dtype) for rest in ([sizes.pairs], [])
                )
                ids = like.new_zeros((tokens, sizes.top_k), dtype=torch.int32)
                actual = results(torch.empty_like(residual), residual, Terms(parts, ids))
                for pair in zip(actual, results(parts.sum(1), residual, None), strict=True):
                    numerics.compare(*pair, 0.04)

        variant = like.shape, sizes, producer.written, producer.keeps_plain
        checks.once("the experts' sum in the next norm", variant, compare)
