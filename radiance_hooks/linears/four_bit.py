"""What INT4 and NVFP4 linears share. Those that `w4a16` has taken have a `Served` kernel."""

import weakref
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from vllm.model_executor.utils import replace_parameter

from radiance_hooks.linears.base import Linear
from radiance_hooks.toolkit import compat
from radiance_kernels.common.registry import define_producer
from radiance_kernels.gemm.w4a16 import W4A16Gemm, Weights

Names = tuple[str, str, str | None, str | None]  # of the layer's parameters, for the fields of `Weights`
_bound: "weakref.WeakValueDictionary[tuple[Any, ...], W4A16Gemm]" = weakref.WeakValueDictionary()


class Served:
    """What the view needs to know of our kernel class."""

    stock: Any  # the kernel that vLLM chose


class FourBit(Linear):
    NAME: ClassVar[str]

    @classmethod
    def of(cls, layer: Any) -> Self | None:
        kinds = Served, cls.stock_class()
        view = cls(layer, compat.kernel_of(layer, kinds, "linear_method"))  # AutoRound wraps GPTQ's or AWQ's
        return view if isinstance(view.stock, cls.stock_class()) and view._has_four_bits() else None

    @staticmethod
    def stock_class() -> type:
        """The base of vLLM's kernels for the format."""
        raise NotImplementedError

    @property
    def stock(self) -> Any:
        return self.kernel.stock if isinstance(self.kernel, Served) else self.kernel

    @property
    def format(self) -> str:
        return self.NAME

    @property
    def starts_early(self) -> bool:
        return isinstance(self.kernel, Served)

    @property
    def names(self) -> Names:
        raise NotImplementedError

    def why_no_gemm(self) -> str | None:
        """What the layer's settings rule out. `pack` judges its tensors."""
        raise NotImplementedError

    def shard_scales(self) -> Tensor | None:
        """A multiplier for each row, where the format has one for each fused shard. Ask before vLLM merges them."""
        return None

    def pack(self, shard_scales: Tensor | None) -> tuple[Weights, int]:
        """Our layout and N, from the tensors that vLLM hands to a kernel. Raises `UnpackableError`."""
        raise NotImplementedError

    def store(self, weights: Weights) -> None:
        """vLLM puts each tensor into the storage of the one that it replaces, so there is one copy."""
        for name, tensor in zip(self.names, weights, strict=True):
            if name is not None:
                replace_parameter(self.layer, name, tensor)

    def _has_four_bits(self) -> bool:
        return True


def weights_of(layer: Any, names: Names) -> list[Any]:
    return [None if name is None else getattr(layer, name) for name in names]


def bind(parts: list[Any], rows: int, dtype: torch.dtype) -> W4A16Gemm:
    """`multiply` uses the result for as long as the caller keeps it."""
    gemm = W4A16Gemm(Weights._make(part if part is None else part.data for part in parts), rows, dtype)
    _bound[_key(parts, rows, dtype)] = gemm
    return gemm


def _key(parts: list[Any], rows: int, dtype: torch.dtype) -> tuple[Any, ...]:
    return rows, dtype, *(part.data_ptr() for part in parts if part is not None)


def _run(x: Tensor, rows: int, bias: Tensor | None, *parts: Any) -> Tensor:
    """A compiled graph passes tensors only, so the GEMM is found by their addresses."""
    gemm = _bound.get(_key([*parts], rows, x.dtype)) or bind([*parts], rows, x.dtype)
    return gemm(x, bias)


multiply = define_producer(
    "four_bit_linear(Tensor x, int rows, Tensor? bias, Tensor codes, Tensor scales, Tensor? zeros,"
    " Tensor? row_scale) -> Tensor",
    _run,
    lambda x, rows, *_: x.new_empty((x.shape[0], rows)),
)
