"""BF16 linears that `packed_bf16` has taken. Their `weight` holds the packed words, and their method is `Served`."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from radiance_hooks.linears.base import Linear
from radiance_hooks.linears.gemm import Gemm, bound_to
from radiance_hooks.linears.inputs import PLAIN
from radiance_kernels.common.registry import define_op
from radiance_kernels.gemm import packed_bf16
from radiance_kernels.gemm.packed_bf16 import Packed


class PackedBf16Gemm(Gemm):
    NAME, input = "packed BF16", PLAIN

    def __init__(self, packed: Packed) -> None:
        self.depth = packed.depth
        super().__init__((packed.data,), packed.rows, torch.bfloat16)

    def kernel_for(self, weights: Sequence[Tensor]) -> packed_bf16.PackedGemm:
        return packed_bf16.PackedGemm(Packed(weights[0], self.rows, self.depth))

    def apply(self, x: Tensor, data: Tensor, bias: Tensor | None) -> Tensor:
        if torch.compiler.is_compiling():  # one graph serves all token counts, so an op must choose
            return _op(x, data, self.rows, self.depth, bias)
        self.follow((data,))
        return self.ours(x, bias)  # type: ignore[arg-type]


class Served:
    """What the view needs to know of our method."""

    radiance_gemm: PackedBf16Gemm


class PackedBf16(Linear):
    format = "packed BF16"

    @classmethod
    def of(cls, layer: Any) -> Self | None:
        return cls(layer, layer.quant_method) if isinstance(layer.quant_method, Served) else None

    @property
    def weights(self) -> tuple[Tensor, ...]:
        return (self.layer.weight,)

    @property
    def starts_early(self) -> bool:
        return True

    def why_no_producer(self, label: str) -> str:
        return f"{label} is not quantised"


def _run(x: Tensor, data: Tensor, rows: int, depth: int, bias: Tensor | None) -> Tensor:
    if isinstance(gemm := bound_to(data, rows), PackedBf16Gemm):
        return gemm.ours(x, bias)  # type: ignore[arg-type]
    return packed_bf16.packed_bf16_gemm(x, Packed(data, rows, depth), bias)


_op = define_op(
    "packed_linear(Tensor x, Tensor data, int rows, int depth, Tensor? bias) -> Tensor",
    _run,
    lambda x, data, rows, depth, bias: x.new_empty((x.shape[0], rows)),
)
