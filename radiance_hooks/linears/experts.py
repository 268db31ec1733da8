"""What a layer's routed experts are. A format with experts has a row in `_BACK_ENDS` or its own view."""

from typing import Any

import torch

from radiance_hooks.linears import describe
from radiance_kernels.moe import Experts

# vLLM's back ends that leave each weight as the checkpoint has it, with the runs in which they interleave up and gate.
_BACK_ENDS = {
    "TritonExperts": 0,
    "TritonOrCutlassExperts": 0,
    "CutlassExpertsFp8": 0,
    "TritonOrDeepGemmExperts": 0,
    "DeepGemmExperts": 0,
    "FlashInferCuteDSLSm90Experts": 32,
}


def routed_experts(layer: Any) -> Experts | str:
    """The present weights of vLLM's `RoutedExperts`, or why our kernels cannot read them."""
    kernel = layer.quant_method.moe_kernel
    back_end = type(layer.quant_method if kernel is None else kernel.fused_experts).__name__
    if back_end not in _BACK_ENDS:
        return f"its experts run on {back_end}, which keeps the weights in a form of its own"
    if layer.moe_config.has_bias:
        return "its experts have biases"
    names = [[f"{stem}_weight_scale_inv", f"{stem}_weight_scale"] for stem in ("w13", "w2")]
    scales = [
        next((getattr(layer, name) for name in either if hasattr(layer, name)), None) for either in names
    ]
    experts = Experts(layer.w13_weight, layer.w2_weight, scales[0], scales[1], _BACK_ENDS[back_end])
    flaw = experts.flaw()
    return experts if flaw is None else f"its experts cannot be read: {flaw}"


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


def format_of(experts: Experts) -> str:
    """For messages and events."""
    if experts.down.dtype != torch.float8_e4m3fn:
        return "16-bit"
    return "FP8" if experts.scale_rows == 1 else "block FP8"
