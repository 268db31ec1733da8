"""What a layer's routed experts are. A format with experts is in names.toml's `plain_experts`, or has its own view."""

from typing import Any

from radiance_hooks import LoadContext, binding
from radiance_hooks.linears import describe
from radiance_kernels.moe import AnyExperts, Experts

_FLASHINFER_INTERLEAVE = 32  # rows of up and of gate in turn


def back_end_of(layer: Any) -> Any:
    """The object of vLLM's that runs the layer's experts."""
    kernel = layer.quant_method.moe_kernel
    return layer.quant_method if kernel is None else kernel.fused_experts


def routed_experts(layer: Any) -> AnyExperts | str:
    """The present weights of vLLM's `RoutedExperts`, or why our kernels cannot read them."""
    if storage := getattr(layer.quant_method, "radiance_experts", None):  # `w4a16` has repacked them
        return storage.stored(layer)
    back_end = back_end_of(layer)
    if (interleave := _interleave(back_end, layer)) is None:
        return f"its experts run on {type(back_end).__name__}, which keeps the weights in a form of its own"
    if layer.moe_config.has_bias:
        return "its experts have biases"
    names = [[f"{stem}_weight_scale_inv", f"{stem}_weight_scale"] for stem in ("w13", "w2")]
    scales = [
        next((getattr(layer, name) for name in either if hasattr(layer, name)), None) for either in names
    ]
    experts = Experts(layer.w13_weight, layer.w2_weight, scales[0], scales[1], interleave)
    flaw = experts.flaw()
    return experts if flaw is None else f"its experts cannot be read: {flaw}"


def _interleave(back_end: Any, layer: Any) -> int | None:
    """`Experts.interleave` for this back end, or None if its layout is unknown."""
    if binding.is_exactly(back_end, "FlashInferCuteDSLSm90Experts"):
        return _FLASHINFER_INTERLEAVE
    if binding.is_exactly(back_end, "FlashInferExperts") and back_end.use_deepseek_fp8_block_scale:
        return layer.w2_weight.shape[2]
    return 0 if binding.is_exactly(back_end, *binding.group("plain_experts")) else None


def shared_expert(mlp: Any) -> Experts | None:
    """A gated MLP as one expert, if our kernels can read it so."""
    gate_up, down = (describe(linear).as_expert() for linear in (mlp.gate_up_proj, mlp.down_proj))
    if gate_up is None or down is None or mlp.gate_up_proj.bias is not None or mlp.down_proj.bias is not None:
        return None
    parts: list[Any] = [
        None if part is None else part[None] for part in (gate_up[0], down[0], gate_up[1], down[1])
    ]
    expert = Experts(*parts)
    return None if expert.flaw() else expert


def why_not_in_place(layer: Any, context: LoadContext) -> str | None:
    """Why this rank does not hold one fixed, contiguous range of experts, or a fixed shard of each."""
    parallel, moe = context.vllm_config.parallel_config, layer.moe_config
    if parallel.enable_eplb or parallel.enable_elastic_ep:
        return "expert load balancing moves the experts"
    if moe.pcp_size > 1 or parallel.use_ubatching:
        return "it does not support context parallelism or micro-batching"
    held = [] if first_held(layer) is None else (layer.expert_map >= 0).nonzero()[:, 0].tolist()
    if held and (held[-1] - held[0] >= len(held) or len(layer.expert_map) != layer.global_num_experts):
        return "this rank's experts do not follow each other"
    return None


def first_held(layer: Any) -> int | None:
    """Under expert parallelism, the number of this rank's first expert."""
    return int((layer.expert_map >= 0).int().argmax()) if layer.moe_config.use_ep else None


def exchanges_tokens(layer: Any) -> bool:
    return layer.moe_config.dp_size > 1 or layer.moe_config.is_sequence_parallel


def why_not_plain(layer: Any, runner: Any = None) -> str | None:
    changes = [layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta]
    changes.append(getattr(layer, "expert_substitution", None))
    factors = {layer.routed_scaling_factor}
    if runner is not None:
        changes += runner.routed_input_transform, runner.routed_output_transform
        factors.add(runner.routed_scaling_factor)
    scaled = factors != {1} or layer.apply_router_weight_on_input
    if layer.activation.value != "silu" or scaled or any(change is not None for change in changes):
        return "its experts are not plain SiLU-gated ones"
    return None


def format_of(experts: AnyExperts) -> str:
    """For messages and events."""
    if not isinstance(experts, Experts):
        return "4-bit"
    if not experts.scale_rows:
        return "16-bit"
    return "FP8" if experts.scale_rows == 1 else "block FP8"
