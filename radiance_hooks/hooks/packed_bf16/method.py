"""The quantisation method of a packed layer. It is no subclass of vLLM's, which would promise a plain weight."""

import weakref
from typing import Any

import torch
from torch import Tensor

from radiance_hooks import HookError, fired
from radiance_hooks.binding import names
from radiance_hooks.hooks.packed_bf16 import HOOK
from radiance_hooks.linears.packed_bf16 import PackedBf16Gemm
from radiance_kernels.gemm.packed_bf16 import TooManyExceptions, pack, packed_bf16_rows, unpack

_RUN = 2048  # rows that are unpacked at a time, because the KV cache has filled the card
_shown: "weakref.WeakValueDictionary[tuple[int, int], Tensor]" = weakref.WeakValueDictionary()


class PackedMethod(names.QuantizeMethodBase):
    radiance_gemm: PackedBf16Gemm

    def __init__(self, name: str) -> None:
        self._name = name

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        raise HookError(f"{HOOK} takes layers that are loaded already, and {self._name} is being built again")

    def process_weights_after_loading(self, layer: Any) -> None:
        """Only a reload calls this. vLLM then copies the result into the old words, whose number never changes."""
        try:
            layer.weight.data = pack(layer.weight.data).data
        except TooManyExceptions as error:
            raise HookError(
                f"{HOOK} cannot reload {self._name}: {error}. Restart with these weights"
            ) from None

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        raise HookError(f"{self._name} is packed, and has not been given its GEMM")

    def embedding(self, layer: Any, ids: Tensor) -> Tensor:
        fired(HOOK, site="embedding")
        return packed_bf16_rows(ids, self.radiance_gemm.layout([layer.weight]))


def show_plain_weight(layer: Any, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    """For `state_dict`, so that a saved model is a plain one. The copy is on the CPU, and tied layers share it."""
    gemm, key = layer.quant_method.radiance_gemm, (id(state), layer.weight.data_ptr())
    if (plain := _shown.get(key)) is None:
        plain = _shown[key] = torch.empty((gemm.rows, gemm.depth), dtype=gemm.dtype, device="cpu")
        for start in range(0, gemm.rows, _RUN):
            rows = slice(start, start + _RUN)
            plain[rows] = unpack(gemm.layout([layer.weight.data]), rows)
    state[f"{prefix}weight"] = plain
