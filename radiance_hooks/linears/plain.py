"""Linears with 16-bit weights."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from radiance_hooks import LoadContext
from radiance_hooks.binding import compat
from radiance_hooks.linears.base import Joined, Linear, share
from radiance_hooks.linears.gemm import Gemm
from radiance_hooks.linears.inputs import Input
from radiance_kernels.formats import plain
from radiance_kernels.gemm.matrix import STORED_TOKENS, Matrix


class PlainGemm(Gemm):
    NAME, MOST_TOKENS, LIMIT = "16-bit", STORED_TOKENS, 0.01

    def matrix(self, weights: Sequence[Tensor]) -> Matrix:
        return plain.Plain(weights[0])

    @classmethod
    def unbound(
        cls,
        q: Tensor,
        scale: Any,
        weights: Sequence[Tensor],
        bias: Tensor | None,
        rows: int,
        dtype: torch.dtype,
    ) -> Tensor:
        return torch.nn.functional.linear(q, weights[0], bias)

    def dense(self, weights: Sequence[Tensor], rows: range) -> Tensor:
        return weights[0][rows.start : rows.stop].cpu().double()


class Plain(Linear):
    """An unquantised method has no kernel object, so its `kernel` is the method."""

    ENTRY, format = "apply", "16-bit"

    @classmethod
    def of(cls, layer: Any, kernel: Any) -> Self | None:
        return cls(layer, layer.quant_method) if compat.is_unquantised(layer) else None

    @property
    def weights(self) -> tuple[Tensor, ...]:
        return (self.layer.weight,)

    @property
    def starts_early(self) -> bool:
        return self.gemm is not None

    def new_gemm(self, context: LoadContext) -> Gemm:
        # Outside CUDA graphs, launch overhead dominates a drafter's linears, and cuBLAS launches faster.
        in_graphs_only = context.is_draft and compat.has_cuda_graphs(context.vllm_config)
        return PlainGemm(self.weights, len(self.layer.weight), self.layer.weight.dtype, in_graphs_only)

    def runs_our_kernel(self, x: Input) -> bool:
        """Also checks the weight's shape and type, because other code may replace an unquantised weight."""
        gemm, weight = self.kernel.radiance_gemm, self.layer.weight
        is_same = (weight.shape, weight.dtype) == (
            (gemm.rows, x.shape[-1]),
            gemm.dtype,
        ) and weight.is_contiguous()
        return is_same and x.shape[-1] == gemm.ours.depth and super().runs_our_kernel(x)

    def why_no_producer(self, label: str) -> str:
        return f"{label} is not quantised"

    def as_expert(self) -> tuple[Tensor, None]:
        return self.layer.weight, None

    def can_join(self, other: Linear) -> bool:
        return isinstance(other, Plain)

    def join(self, other: Linear, context: LoadContext) -> Joined:
        weight, stock = share((self, other), "weight"), compat.plain_gemm(self.layer)
        return lambda x: stock(None, x, weight, None)
