"""What INT4 and NVFP4 linears share."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor

from radiance_hooks.binding import names
from radiance_hooks.linears.base import Linear
from radiance_hooks.linears.gemm import Gemm
from radiance_kernels.formats.w4a16 import Weights, dequantise, matrix_of
from radiance_kernels.gemm.matrix import Matrix


class FourBitGemm(Gemm):
    @staticmethod
    def layout(weights: Sequence[Tensor]) -> Weights:
        """`weights` are the fields that the format has."""
        raise NotImplementedError

    def matrix(self, weights: Sequence[Tensor]) -> Matrix:
        return matrix_of(self.layout(weights), self.rows)

    def dense(self, weights: Sequence[Tensor], rows: range) -> Tensor:
        """Dequantises whole tiles of rows, as the layout requires, and then drops the excess."""
        return dequantise(self.layout([part[rows.start : rows.start + 128].cpu() for part in weights]))[
            : len(rows)
        ]


class FourBit(Linear):
    GEMM: ClassVar[type[FourBitGemm]]

    @property
    def format(self) -> str:
        return self.GEMM.NAME

    @property
    def starts_early(self) -> bool:
        return self.gemm is not None

    @property
    def parameter_names(self) -> tuple[str, ...]:
        """The names of the parameters that hold our layout."""
        raise NotImplementedError

    @property
    def weights(self) -> tuple[Tensor, ...]:
        return tuple(getattr(self.layer, name) for name in self.parameter_names)

    def why_no_gemm(self) -> str | None:
        """What the layer's settings rule out. `pack` judges its tensors."""
        raise NotImplementedError

    def shard_scales(self) -> Tensor | None:
        """A multiplier for each row, where the format has one for each fused shard. Ask before vLLM merges them."""
        return None

    def pack(self, shard_scales: Tensor | None) -> tuple[Weights, int]:
        """Our layout and N, from the tensors that vLLM hands to a kernel. Raises `UnpackableError`."""
        raise NotImplementedError

    def suit_stock(self) -> None:
        """For the check at load: assigns new data to any parameter whose values vLLM's kernels would misread."""

    def store(self, weights: Weights) -> None:
        """vLLM puts each tensor into the storage of the one that it replaces, so there is one copy."""
        for name, tensor in zip(self.parameter_names, fields_of(weights), strict=True):
            names.replace_parameter(self.layer, name, tensor)


def fields_of(weights: Weights) -> list[Any]:
    return [part for part in weights if part is not None]
