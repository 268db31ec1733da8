"""What a linear takes as its input, and the object that carries quantised activations to it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

import radiance_kernels
from radiance_hooks import binding

Input: TypeAlias = Any  # a tensor, or vLLM's QuantizedActivation
Quantiser = Callable[..., tuple[Tensor, Tensor]]


# Formats with 16-bit activations import this module too, and need none of the names in it.
_Quantised: Any = binding.find("QuantizedActivation") or object


@dataclass(slots=True)
class Activation(_Quantised):
    """Quantised input, with the tensor attributes that layers read. It can also carry the unquantised values."""

    plain: Tensor | None

    @property
    def dtype(self) -> torch.dtype:
        return self.orig_dtype

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def shape(self) -> torch.Size:
        return self.orig_shape

    def size(self, dim: int) -> int:
        return self.data.size(dim)


@dataclass(frozen=True)
class InputFormat:
    name: str
    key: Any = None  # vLLM's
    dynamic: bool = False  # FP8 with scales that follow from the values, which every producer can write
    group_size: int | None = None
    round_from: int = 0  # from this many tokens on, the scales are powers of two. Zero means never.

    def options(self, reader: Any = None) -> dict[str, Any]:
        """A producer's keyword arguments. A fixed scale is the `reader`'s present one, which a reload may replace."""
        if self.dynamic:
            return {"group_size": self.group_size, "round_from": self.round_from}
        if self == STATIC:
            return {"scale": reader.input_scale}
        return {"global_scale": reader.input_global_scale_inv} if self == NVFP4 else {"plain": True}

    def carry(
        self,
        q: Tensor,
        scale: Tensor | None,
        dtype: torch.dtype,
        plain: Tensor | None = None,
        shape: torch.Size | None = None,
    ) -> Input:
        """A producer's result as a linear takes it. `shape` is that of the values, if the codes have another."""
        fields: Any = q, scale, dtype, q.shape if shape is None else shape, self.key, plain
        return q if scale is None else Activation(*fields)

    def quantise(self, x: Tensor) -> tuple[Tensor, Tensor]:
        rows = x if x.stride(1) == 1 else x.contiguous()
        return radiance_kernels.gate_mul_quant(rows, None, **self.options())

    def unpack(self, x: Input, quantise: Quantiser | None = None) -> tuple[Tensor, Tensor]:
        """A linear's input as [M, K] codes and their scales."""
        if isinstance(x, Tensor):
            return (quantise or self.quantise)(x.reshape(-1, x.shape[-1]))
        if x.quant_key != self.key:
            raise ValueError(f"the linear takes {self.name}, not {x.quant_key}")
        return x.data.flatten(0, -2), x.scale.flatten(0, -2) if self.group_size else x.scale.reshape(-1, 1)


PLAIN = InputFormat("16 bits")
PER_TOKEN = InputFormat("per-token FP8", binding.find("kFp8DynamicTokenSym"), dynamic=True)
PER_128 = InputFormat("1x128 FP8", binding.find("kFp8Dynamic128Sym"), dynamic=True, group_size=128)
STATIC = InputFormat("static FP8", binding.find("kFp8StaticTensorSym"))
NVFP4 = InputFormat("NVFP4", binding.find("kNvfp4Dynamic"))


def by_key(key: Any) -> InputFormat:
    return next((each for each in (PLAIN, PER_TOKEN, PER_128, STATIC, NVFP4) if each.key == key), PLAIN)
