"""The quantisation method of a packed layer. It is no subclass of vLLM's, which would promise a plain weight."""

import weakref
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from radiance_hooks import HookError, fired
from radiance_hooks.hooks.packed_bf16 import HOOK
from radiance_hooks.linears.packed_bf16 import PackedBf16Gemm, Served
from radiance_kernels.gemm.packed_bf16 import Packed, TooManyExceptions, pack, packed_bf16_rows, unpack

_RUN = 2048  # rows that are unpacked at a time, because the KV cache has filled the card
_shown: "weakref.WeakValueDictionary[tuple[int, int], Tensor]" = weakref.WeakValueDictionary()


class PackedMethod(Served, QuantizeMethodBase):
    def __init__(self, gemm: PackedBf16Gemm, name: str, site: str) -> None:
        self.radiance_gemm, self._name, self._site = gemm, name, site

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
        gemm = self.radiance_gemm
        if x.dtype != gemm.dtype or x.shape[-1] != gemm.depth:
            raise ValueError(
                f"{self._name} takes {gemm.dtype} [..., {gemm.depth}], not {x.dtype} {list(x.shape)}"
            )
        fired(HOOK, site=self._site)
        return gemm.apply(x.reshape(-1, gemm.depth), layer.weight, bias).view(*x.shape[:-1], gemm.rows)

    def embedding(self, layer: Any, ids: Tensor) -> Tensor:
        fired(HOOK, site="embedding")
        return packed_bf16_rows(ids, Packed(layer.weight, self.radiance_gemm.rows, self.radiance_gemm.depth))


def show_plain_weight(layer: Any, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    """For `state_dict`, so that a saved model is a plain one. The copy is on the CPU, and tied layers share it."""
    gemm, key = layer.quant_method.radiance_gemm, (id(state), layer.weight.data_ptr())
    if (plain := _shown.get(key)) is None:
        plain = _shown[key] = torch.empty((gemm.rows, gemm.depth), dtype=gemm.dtype, device="cpu")
        for start in range(0, gemm.rows, _RUN):
            rows = slice(start, start + _RUN)
            plain[rows] = unpack(Packed(layer.weight.data, gemm.rows, gemm.depth), rows)
    state[f"{prefix}weight"] = plain
