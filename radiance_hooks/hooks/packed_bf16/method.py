"""The quantisation method of a packed layer. It is no subclass of vLLM's, which would promise a plain weight."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from radiance_hooks import HookError, fired
from radiance_hooks.hooks.packed_bf16 import HOOK
from radiance_hooks.linears.packed_bf16 import PackedBf16Gemm, Served
from radiance_kernels.gemm.packed_bf16 import Packed, TooManyExceptions, pack, packed_bf16_rows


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
