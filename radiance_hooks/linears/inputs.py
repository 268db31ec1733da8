"""What a linear takes as its input, and the object that carries quantised activations to it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.layers.quantization.utils import quant_utils

import radiance_kernels

Input: TypeAlias = "Tensor | QuantizedActivation"
Quantiser = Callable[..., tuple[Tensor, Tensor]]


@dataclass(slots=True)
class Activation(QuantizedActivation):
    """Also answers what a GDN layer asks of its input, and can carry the unquantised values along."""

    plain: Tensor | None

    @property
    def dtype(self) -> torch.dtype:
        return self.orig_dtype

    @property
    def device(self) -> torch.device:
        return self.data.device

    def size(self, dim: int) -> int:
        return self.data.size(dim)


@dataclass(frozen=True)
class InputFormat:
    name: str
    key: Any = None  # vLLM's
    dynamic: bool = False  # FP8 with scales that follow from the values, which every producer can write
    group_size: int | None = None
    round_from: int = 0  # from so many tokens on, the scales are powers of two. Zero means never.

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments for a producer."""
        return {"group_size": self.group_size, "round_from": self.round_from}

    def carry(self, q: Tensor, scale: Tensor, dtype: torch.dtype, plain: Tensor | None = None) -> Activation:
        return Activation(q, scale, dtype, q.shape, self.key, plain)

    def quantise(self, x: Tensor) -> tuple[Tensor, Tensor]:
        rows = x if x.stride(1) == 1 else x.contiguous()
        return radiance_kernels.gate_mul_quant(rows, None, **self.options)

    def unpack(
        self, x: Input, quantise: Quantiser | None = None
    ) -> tuple[Tensor, Tensor, torch.dtype, tuple[int, ...]]:
        """A linear's input as [M, K] codes and [M, groups] scales, with its original dtype and leading sizes."""
        if isinstance(x, QuantizedActivation):
            if x.quant_key != self.key:
                raise ValueError(f"the linear takes {self.name}, not {x.quant_key}")
            scale = x.scale.flatten(0, -2) if self.group_size else x.scale.reshape(-1, 1)
            return x.data.flatten(0, -2), scale, x.orig_dtype, tuple(x.data.shape[:-1])
        return *(quantise or self.quantise)(x.reshape(-1, x.shape[-1])), x.dtype, tuple(x.shape[:-1])


PLAIN = InputFormat("16 bits")
PER_TOKEN = InputFormat("per-token FP8", quant_utils.kFp8DynamicTokenSym, dynamic=True)
PER_128 = InputFormat("1x128 FP8", quant_utils.kFp8Dynamic128Sym, dynamic=True, group_size=128)
STATIC = InputFormat("static FP8", quant_utils.kFp8StaticTensorSym)
NVFP4 = InputFormat("NVFP4", quant_utils.kNvfp4Dynamic)


def by_key(key: Any) -> InputFormat:
    return next((each for each in (PER_TOKEN, PER_128, STATIC, NVFP4) if each.key == key), PLAIN)
