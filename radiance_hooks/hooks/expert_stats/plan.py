"""The post-load steps. Each returns why its layer is not counted, or taps the layer's routing."""

import inspect
from typing import Any

import torch

import radiance_hooks
from radiance_hooks import LoadContext
from radiance_hooks.binding import names
from radiance_hooks.hooks.expert_stats import HOOK, seams
from radiance_hooks.hooks.expert_stats.counters import Counters
from radiance_hooks.hooks.expert_stats.recorder import Recorder
from radiance_hooks.toolkit.wrapping import Args, Kwargs, argument
from radiance_kernels.common.support import interpreting


def router(layer: Any, context: LoadContext) -> str | None:
    """A layer on vLLM's router. `_compute_routing` gives logical ids, ahead of the load balancer."""
    counters = _counters(context)
    if isinstance(counters, str):
        return counters
    experts = layer.moe_config.num_logical_experts
    if reason := _unsupported(context) or _bypass(layer):
        return counters.leave_out(context.name, experts, reason)
    tap = counters.tap(context.name, experts, can_wait=_routes_stay_intact(layer) and not context.is_draft)
    compute = layer.router._compute_routing
    # This router reports a zero expert as expert 0 with weight 0.
    has_zero_experts = isinstance(layer.router, names.ZeroExpertRouter)

    def compute_and_count(*args: Any, **kwargs: Any) -> tuple[torch.Tensor, torch.Tensor]:
        weights, ids = compute(*args, **kwargs)
        counters.add(tap, ids.long().masked_fill(weights == 0, -1) if has_zero_experts else ids, weights)
        return weights, ids

    layer.router._compute_routing = compute_and_count
    return None


def mega_moe(layer: Any, context: LoadContext) -> str | None:
    """MegaMoE's experts: the model routes by itself, and hands them logical ids."""
    counters = _counters(context)
    if isinstance(counters, str):
        return counters
    takes_routes = list(inspect.signature(layer.forward).parameters)[1:3] == ["topk_weights", "topk_ids"]
    if reason := _unsupported(context) or (
        None if takes_routes else f"{type(layer).__name__} routes by itself"
    ):
        return counters.leave_out(context.name, layer.num_logical_experts, reason)
    tap = counters.tap(context.name, layer.num_logical_experts, can_wait=False)

    def count(module: Any, args: Args, kwargs: Kwargs) -> None:
        counters.add(tap, argument(args, kwargs, 2, "topk_ids"), argument(args, kwargs, 1, "topk_weights"))

    layer.register_forward_pre_hook(count, with_kwargs=True)
    return None


def _counters(context: LoadContext) -> Counters | str:
    options = radiance_hooks.options(HOOK)
    if not options["dir"]:
        return "no folder is set. Name one in RADIANCE_HOOK_EXPERT_STATS__DIR"
    if not options["period"] > 0:
        raise ValueError(f"the option period must be above 0 seconds, not {options['period']}")
    if seams.recorder is None:
        seams.recorder = Recorder(options["dir"], options["period"], context.vllm_config)
    return seams.recorder.counters_for("draft" if context.is_draft else "target")


def _unsupported(context: LoadContext) -> str | None:
    parallel = context.vllm_config.parallel_config
    if not names.current_platform.is_cuda_alike() and not interpreting():
        return "the counting kernel needs an NVIDIA or AMD GPU"
    if parallel.use_ubatching:
        return "under dual-batch overlap, padding cannot be told from tokens"
    if parallel.prefill_context_parallel_size > 1:
        return "under prefill context parallelism, padding cannot be told from tokens"
    if context.is_draft and context.vllm_config.speculative_config.method == "draft_model":
        return "a separate draft model does not tell its tokens from its padding"
    return None


def _bypass(layer: Any) -> str | None:
    if layer.is_monolithic:
        method = type(layer.routed_experts.quant_method).__name__
        return (
            f"{method} runs a monolithic kernel, which bypasses vLLM's router. "
            "Choose another --moe-backend, such as triton"
        )
    if not isinstance(layer.router, names.BaseRouter):
        return f"{type(layer.router).__name__} is not built on vLLM's router"
    return None


def _routes_stay_intact(layer: Any) -> bool:
    """AITER writes every layer's routes into one buffer, and expert substitution rewrites them in place."""
    substitutes = any(getattr(part, "expert_substitution", None) is not None for part in layer.modules())
    return type(layer) is names.MoERunner and not names.current_platform.is_rocm() and not substitutes
