"""The quantisation method of a packed layer. It is no subclass of vLLM's, which would promise a plain weight."""

from typing import Any

from torch import Tensor

from radiance_hooks import HookError, fired
from radiance_hooks.binding import names
from radiance_hooks.hooks.packed_bf16 import HOOK
from radiance_hooks.linears.packed_bf16 import PackedBf16Gemm
from radiance_kernels.formats.packed_bf16 import TooManyExceptions, pack, packed_bf16_rows


class PackedMethod(names.QuantizeMethodBase):
    radiance_gemm: PackedBf16Gemm

    def __init__(self, name: str, words: Tensor) -> None:
        self._name, self._words = name, words
        self.why_not_reloaded: str | None = None

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        raise HookError(f"{HOOK} takes layers that are loaded already, and {self._name} is being built again")

    def process_weights_after_loading(self, layer: Any) -> None:
        """Only a reload calls this. vLLM then copies the result into the old words, whose number never changes.

        An error here would leave the other layers half built, so `seams` raises it when the reload has ended.
        """
        if layer.weight.dtype == self._words.dtype:
            return
        try:
            layer.weight.data = pack(layer.weight.data).data
        except TooManyExceptions as error:
            layer.weight.data, self.why_not_reloaded = self._words, f"{self._name}: {error}"

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        raise HookError(f"{self._name} is packed, and has not been given its GEMM")

    def embedding(self, layer: Any, ids: Tensor) -> Tensor:
        fired(HOOK, site="embedding")
        return packed_bf16_rows(ids, self.radiance_gemm.layout([layer.weight]))
