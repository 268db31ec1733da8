"""The post-load step for the forward wrapper, which supports Qwen's gated attention, compiled or not."""

from typing import Any

from vllm.model_executor.models.qwen3_next import Qwen3NextAttention

from radiance_hooks import LoadContext
from radiance_hooks.hooks.attn_quant import HOOK, outputs, policy
from radiance_hooks.linears import describe
from radiance_hooks.linears.inputs import NVFP4, STATIC
from radiance_hooks.linears.sites import site_for, unfusable


def output_gate(layer: Any, context: LoadContext) -> str | None:
    if type(layer).forward is not Qwen3NextAttention.forward:
        return f"{type(layer).__name__} has a forward pass of its own"
    if not layer.attn_output_gate:
        return "the attention has no output gate"
    o_proj = describe(layer.o_proj)
    if o_proj.input == STATIC and getattr(layer, "use_fused_output_gate", False):
        return "vLLM fuses the gate with static FP8 quantisation itself"
    if o_proj.input in (STATIC, NVFP4):
        if reason := unfusable(context) or policy.unwanted(o_proj.input):
            return reason
        layer.radiance_gate = outputs.StaticGate() if o_proj.input == STATIC else outputs.Nvfp4Gate()
        return None
    site = site_for(HOOK, {"o_proj": layer.o_proj}, context)
    if isinstance(site, str):
        return site
    outputs.check_gate(site.input, o_proj.depth, context)
    layer.radiance_gate = outputs.OutputGate(site.input)
    return None
