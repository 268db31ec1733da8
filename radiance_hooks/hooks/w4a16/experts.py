"""Routed experts. Our layout replaces that of vLLM's back end, so we serve steps of every size."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from radiance_hooks import KernelError, fired
from radiance_hooks.binding import names
from radiance_hooks.hooks.w4a16 import HOOK, check, policy, race
from radiance_hooks.linears.attach import Declined
from radiance_hooks.linears.experts import first_held
from radiance_hooks.linears.four_bit_experts import Storage, storage_of
from radiance_hooks.toolkit import obstacles
from radiance_hooks.toolkit.addresses import addresses_of
from radiance_kernels.formats.w4a16 import UnpackableError
from radiance_kernels.moe import ChosenExperts
from radiance_kernels.moe.four_bit import FourBitExperts


def take_over(method: Any, layer: Any, stock_repack: Callable[[Any], None]) -> bool:
    """Whether the layer's weights are now in our layout. A reload keeps the first decision, as graphs hold it."""
    storage = storage_of(method)
    if storage is None or hasattr(method, "radiance_reason"):
        return False
    if hasattr(method, "radiance_experts"):
        storage.store(layer, _packed(storage, layer))
        return True
    context = obstacles.context_before_loading()
    if reason := policy.objection_to_experts(layer, storage.format, context):
        method.radiance_reason = reason  # the post-load step reports it
        return False
    try:
        experts = _packed(storage, layer)
        kernels = ChosenExperts(experts, layer.top_k, first_held(layer))
        check.verify_experts(storage.format, kernels)
        if reason := race.why_experts_lose(layer, storage.format, kernels, stock_repack, context):
            raise Declined(reason)
    except (Declined, UnpackableError, KernelError) as error:
        method.radiance_reason, method.radiance_failed = str(error), isinstance(error, KernelError)
        return False
    storage.store(layer, experts)
    # The method keeps its class, because vLLM's weight loader goes by that name.
    method.radiance_experts, method.apply = storage, _Apply(storage, kernels.first)
    method.get_fused_moe_quant_config = lambda layer: names.FusedMoEQuantConfig.make()
    return True


def _packed(storage: Storage, layer: Any) -> FourBitExperts:
    if layer.moe_config.has_bias or layer._loaded_expert_biases:
        raise UnpackableError("its experts have biases")
    return storage.packed(layer)


class _Apply:
    """Stands in for the method's `apply`. vLLM's runner sees to the shared expert."""

    def __init__(self, storage: Storage, first: int | None) -> None:
        self._storage, self._first, self._site = storage, first, f"{storage.format} experts"
        self._kernels: ChosenExperts | None = None
        self._addresses: list[int] = []

    def report(self) -> None:
        """`moe_block` calls this too, because it runs the repacked experts without `apply`."""
        fired(HOOK, site=self._site)

    def __call__(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: Any
    ) -> Tensor:
        self.report()
        addresses = addresses_of(layer)
        if self._kernels is None or addresses != self._addresses:  # a reload may move the weights
            self._kernels, self._addresses = (
                ChosenExperts(self._storage.stored(layer), layer.top_k, self._first),
                addresses,
            )
        return self._kernels(x, topk_ids, topk_weights)
