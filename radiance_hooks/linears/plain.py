"""Linears with 16-bit weights."""

from typing import Any, Self

from torch import Tensor

from radiance_hooks import LoadContext
from radiance_hooks.binding import compat
from radiance_hooks.linears.base import Joined, Linear, share


class Plain(Linear):
    format = "16-bit"

    @classmethod
    def of(cls, layer: Any, kernel: Any) -> Self | None:
        return cls(layer) if compat.is_unquantised(layer) else None

    def why_no_producer(self, label: str) -> str:
        return f"{label} is not quantised"

    def as_expert(self) -> tuple[Tensor, None]:
        return self.layer.weight, None

    def can_join(self, other: Linear) -> bool:
        return isinstance(other, Plain)

    def join(self, other: Linear, context: LoadContext) -> Joined:
        weight, stock = share((self, other), "weight"), compat.plain_gemm(self.layer)
        return lambda x: stock(None, x, weight, None)
