"""BF16 linears that `packed_bf16` has taken. Their `weight` holds the packed words."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from radiance_hooks.linears.base import Linear
from radiance_hooks.linears.gemm import Gemm
from radiance_kernels.formats import packed_bf16
from radiance_kernels.formats.packed_bf16 import Packed
from radiance_kernels.gemm.matrix import Matrix


class PackedBf16Gemm(Gemm):
    NAME, LIMIT, FINITE_WEIGHTS = "packed BF16", 0.01, False

    def __init__(self, weights: Sequence[Tensor], rows: int, dtype: torch.dtype, depth: int) -> None:
        self.depth = depth
        super().__init__(weights, rows, dtype)

    def layout(self, weights: Sequence[Tensor]) -> Packed:
        return Packed(weights[0], self.rows, self.depth)

    def matrix(self, weights: Sequence[Tensor]) -> Matrix:
        return packed_bf16.PackedBf16(self.layout(weights))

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
        return cls(weights, rows, dtype, q.shape[1]).run(q, None, bias)

    def dense(self, weights: Sequence[Tensor], rows: range) -> Tensor:
        return packed_bf16.unpack(self.layout(weights), slice(rows.start, rows.stop)).cpu().double()


class PackedBf16(Linear):
    """An unquantised method has no kernel object, so its `kernel` is the method."""

    ENTRY, format = "apply", "packed BF16"

    @classmethod
    def of(cls, layer: Any, kernel: Any) -> Self | None:
        is_packed = isinstance(getattr(layer.quant_method, "radiance_gemm", None), PackedBf16Gemm)
        return cls(layer, layer.quant_method) if is_packed else None

    @property
    def weights(self) -> tuple[Tensor, ...]:
        return (self.layer.weight,)

    @property
    def starts_early(self) -> bool:
        return True

    def why_no_producer(self, label: str) -> str:
        return f"{label} is not quantised"
