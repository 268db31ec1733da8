"""Under data parallelism, vLLM routes and exchanges the tokens. Only the experts between the exchanges are ours."""

from typing import Any

import torch
from torch import Tensor

from radiance_hooks import LoadContext, binding, fired, noop
from radiance_hooks.binding import compat
from radiance_hooks.hooks.moe_block import HOOK
from radiance_hooks.hooks.moe_block.beside_vllm import compare
from radiance_hooks.hooks.moe_block.sizes import largest_step
from radiance_hooks.linears import experts
from radiance_hooks.toolkit import checks, numerics
from radiance_hooks.toolkit.addresses import addresses_of
from radiance_hooks.toolkit.auto import unless_forced
from radiance_kernels import reference
from radiance_kernels.moe import ChosenExperts, Experts, plans


def take_over(layer: Any, context: LoadContext) -> str | None:
    kernel, back_end = layer.quant_method.moe_kernel, experts.back_end_of(layer)
    if reason := compat.why_not_since_036(HOOK, "dispatched_experts"):
        return reason
    if not binding.is_exactly(back_end, "TritonExperts", "FlashInferExperts") or not binding.is_exactly(
        kernel.prepare_finalize, "MoEPrepareAndFinalizeNaiveDPEPModular"
    ):
        return (
            "under data parallelism, it needs vLLM's default experts and its default way to exchange tokens"
        )
    if isinstance(routed := experts.routed_experts(layer), str):
        return routed
    untimed = "under data parallelism there is no race, and only its Hopper kernels are known to gain"
    if not plans.has_pipeline(routed) and (reason := unless_forced(HOOK, untimed, may_gain=True)):
        return reason
    assert isinstance(routed, Experts)
    site = Dispatched(layer, back_end.apply, context.model_config.dtype)
    checks.once(
        "the dispatched experts", (routed.shape, routed.scale_rows, layer.top_k), lambda: _check(site, layer)
    )
    back_end.apply = site
    return None


class Dispatched:
    """Stands in for the `apply` of vLLM's back end."""

    def __init__(self, layer: Any, stock: Any, dtype: torch.dtype) -> None:
        self._layer, self._stock, self._dtype = layer, stock, dtype
        self._bind()
        self.most_tokens = largest_step(layer, self.kernels.experts, layer.top_k, layer.global_num_experts)

    def _bind(self) -> None:
        layer, routed = self._layer, experts.routed_experts(self._layer)
        assert isinstance(routed, Experts)
        self.kernels = ChosenExperts(routed, layer.top_k, experts.first_held(layer), self._dtype)
        self._addresses = addresses_of(layer)

    def __call__(self, output: Tensor, hidden_states: Tensor, **given: Any) -> Any:
        if len(hidden_states) > self.most_tokens:
            return self._stock(output=output, hidden_states=hidden_states, **given)
        if addresses_of(self._layer) != self._addresses:  # a reload has moved the weights
            self._bind()
        fired(HOOK, site="dispatched", format=experts.format_of(self.kernels.experts))
        self.kernels(hidden_states, given["topk_ids"], given["topk_weights"], given["a1q_scale"], output)
        return None


def _check(site: Dispatched, layer: Any) -> None:
    """Each variant against vLLM's own back end, on tokens that choose among the first experts of this rank."""
    routed, impl, dtype = site.kernels.experts, layer.quant_method.moe_kernel.impl, layer.moe_config.in_dtype
    assert isinstance(routed, Experts)
    draw, first = numerics.normal(routed.down.device), experts.first_held(layer) or 0
    for tokens in (count + 1 for count in site.kernels.token_buckets if count < site.most_tokens):
        x = numerics.exact_in_fp8(tokens, routed.shape[1], routed.down.device).to(dtype)
        x[0] = 0
        is_plain = not routed.scale_rows or impl.fused_experts.expects_unquantized_inputs
        output = {"plain": True} if is_plain else {"group_size": 128} if routed.scale_rows > 1 else {}
        q, scale = reference.gate_mul_quant(x, None, **output)
        weights, ids = (
            draw(tokens, min(layer.top_k + 2, layer.global_num_experts)).softmax(1).topk(layer.top_k)
        )
        ids = ((ids + first - 1) % layer.global_num_experts).int()
        sizes = layer.global_num_experts, routed.shape[0], layer.expert_map
        with (
            checks.tentatively(layer, impl.prepare_finalize),
            checks.beside(type(impl.fused_experts).__name__),
        ):
            impl.prepare_finalize.allocate_fused_expert_output = (
                noop  # it would ask for the other ranks' sizes
            )
            inputs = (
                q,
                scale if scale is None else scale.contiguous(),
                routed.gate_up,
                routed.down,
                weights,
                ids,
            )
            expected = impl._fused_experts(dtype, *inputs, layer.activation, *sizes, False, None)
            compare(site.kernels(q, ids, weights, scale), expected, routed.activations is None)
