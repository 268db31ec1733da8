"""The post-load steps. Each returns why its layer stays as it is, or checks the kernels and sets the layer up."""

from typing import Any

import radiance_hooks
from radiance_hooks import LoadContext, binding
from radiance_hooks.binding import compat, names
from radiance_hooks.engine.errors import Unconcerned
from radiance_hooks.hooks.moe_block import HOOK, dispatched
from radiance_hooks.hooks.moe_block.beside_vllm import check_runner, why_shared_differs
from radiance_hooks.hooks.moe_block.check import check_block, check_norm
from radiance_hooks.hooks.moe_block.next_norm import NextNorm
from radiance_hooks.hooks.moe_block.race import race_block
from radiance_hooks.hooks.moe_block.site import Block, weights_of
from radiance_hooks.hooks.moe_block.sizes import largest_step
from radiance_hooks.linears import all_reduce, describe, experts, producers
from radiance_hooks.linears.plain import Plain
from radiance_hooks.toolkit import obstacles
from radiance_hooks.toolkit.auto import unless_forced, why_off_on_this_card
from radiance_kernels.common.support import is_hopper
from radiance_kernels.moe import MoeBlock


def take_over(runner: Any, context: LoadContext) -> str | None:
    if reason := _obstacle(runner, context):
        return reason
    if experts.exchanges_tokens(runner.routed_experts):
        reason = experts.why_not_plain(runner.routed_experts) or _unwanted(context)
        return reason or dispatched.take_over(runner.routed_experts, context)
    if reason := _other_routing(runner, context) or _other_experts(runner):
        return reason
    if isinstance(weights := weights_of(runner), str):
        return weights
    if reason := _unwanted(context):
        return reason
    router, routed, shared = weights
    if shared is not None and (reason := why_shared_differs(runner, router, shared, context)):
        radiance_hooks.skipped(HOOK, f"vLLM runs the shared expert beside our kernels: {reason}", partly=True)
        router, shared = router._replace(shared_gate=None), None
    try:
        kernels = MoeBlock(router, routed, shared)
    except (TypeError, ValueError) as error:
        return str(error)
    if (
        is_hopper(router.weight.device)
        and not kernels.has_pipeline
        and (reason := unless_forced(HOOK, "its experts' width does not suit our Hopper kernels"))
    ):
        return reason
    if isinstance(won := race_block(runner, kernels, context), str):
        return won
    most_tokens, compiled = (
        largest_step(runner.routed_experts, routed, router.top_k, len(router.weight), won),
        compat.is_compiled(context.model),
    )
    check_block(kernels, min(most_tokens, context.vllm_config.scheduler_config.max_num_batched_tokens))
    site = Block(runner, kernels, most_tokens, in_op=compiled)
    check_runner(runner, site, context)
    # Outside its custom op, vLLM also accepts a result with the shared expert's already added.
    if not compiled:
        has_shared = runner.shared_experts is not None
        runner._forward_entry = names.moe_forward_shared if has_shared else names.moe_forward
    runner.radiance_block = site
    return None


def fuse_norm(layer: Any, context: LoadContext) -> str | None:
    norm, site = (
        layer.post_attention_layernorm,
        getattr(getattr(layer.mlp, "experts", None), "radiance_block", None),
    )
    if site is None:
        return Unconcerned("the layer has no MoE block of ours")
    if not binding.is_exactly(layer, "NvidiaDecoderLayer"):
        return "the norm before the router is fused in vLLM's NVIDIA classes of Qwen3.5 only"
    if reason := all_reduce.why_unknown(HOOK, norm):
        return reason
    check_norm(site.kernels(), norm)
    producers.check_norm(norm, 1, context)
    norm.radiance_block = site
    site.next_norm = _next_norm(layer, site, context)
    return None


def _next_norm(layer: Any, site: Block, context: LoadContext) -> NextNorm | None:
    """The next layer's norm, if it can add up the experts. Nothing may change the block's result in between."""
    stack, _, place = context.name.rpartition(".")
    following = (
        context.model.get_submodule(stack)._modules.get(str(int(place) + 1)) if place.isdigit() else None
    )
    norm: Any = getattr(following, "input_layernorm", None)
    if (
        not hasattr(norm, "radiance_norm")
        or context.is_draft
        or layer.layer_scale
        or context.vllm_config.parallel_config.tensor_parallel_size > 1
        or compat.why_not_since_036(HOOK, "next_norm")
    ):
        return None
    between: list[Any] = [
        context.model.get_submodule(stack.rpartition(".")[0]),
        layer,
        layer.mlp,
        layer.mlp.experts,
        following,
    ]
    if not all(binding.is_reviewed(type(module).forward, "next_norm") for module in between):
        return None
    ahead = NextNorm(norm, between[1:])
    ahead.check(site.kernels().router)
    norm.radiance_norm = ahead
    return ahead


def _obstacle(runner: Any, context: LoadContext) -> str | None:
    every = obstacles.lora, obstacles.offloading, obstacles.batch_invariance, obstacles.no_kernels
    return experts.why_not_in_place(runner.routed_experts, context) or obstacles.first(context, *every)


def _other_routing(runner: Any, context: LoadContext) -> str | None:
    router, gate = runner.router, runner.gate
    if (
        type(runner) is not names.MoERunner
        or type(router) is not names.FusedTopKRouter
        or router.scoring_func != "softmax"
    ):
        return "its router is not a plain softmax with top-k"
    if gate is None or runner.shared_expert_gate is not None:
        return "the model runs its router apart from the experts, or joined with the shared expert's gate"
    if (
        not isinstance(describe(gate), Plain)
        or gate.bias is not None
        or _logit_type(gate) != context.model_config.dtype
    ):
        return "its router is quantised, has a bias or gives float32 logits"
    return None


def _logit_type(gate: Any) -> Any:
    return getattr(gate, "out_dtype", None) or gate.weight.dtype


def _other_experts(runner: Any) -> str | None:
    if reason := experts.why_not_plain(runner.routed_experts, runner):
        return reason
    if runner.moe_config.hidden_dim != runner.gate.input_size or runner._fused_output_is_reduced:
        return "its back end pads the hidden size, or reduces over the ranks"
    return None


def _unwanted(context: LoadContext) -> str | None:
    if context.vllm_config.kernel_config.moe_backend != "auto":
        return unless_forced(HOOK, "--moe-backend asks for a kernel by name")
    return why_off_on_this_card(HOOK)
