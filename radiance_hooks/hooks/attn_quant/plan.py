"""The post-load step for Qwen's gated attention, compiled or not."""

from typing import Any

from radiance_hooks import LoadContext
from radiance_hooks.binding import names
from radiance_hooks.hooks.attn_quant import HOOK, outputs, policy
from radiance_hooks.linears import describe
from radiance_hooks.linears.inputs import NVFP4, STATIC
from radiance_hooks.linears.sites import site_for, unfusable


def output_gate(layer: Any, context: LoadContext) -> str | None:
    if type(layer).forward is not names.Qwen3NextAttention.forward:
        return f"{type(layer).__name__} has a forward pass of its own"
    if not layer.attn_output_gate:
        return "the attention has no output gate"
    o_proj = describe(layer.o_proj)
    if o_proj.input in (STATIC, NVFP4):
        written, reason = o_proj.input, unfusable(context) or policy.unwanted(o_proj.input)
    else:
        site = site_for(HOOK, {"o_proj": layer.o_proj}, context)
        if isinstance(site, str):
            return site
        written, reason = site.input, None
    stock = outputs.StockGate(layer, o_proj.depth, context)
    if stock.is_quantised:
        return f"vLLM fuses the gate with the quantisation to {written.name} itself"
    if reason:
        return reason
    stock.check()
    if written.dynamic:
        outputs.check_gate(written, o_proj.depth, context)
    layer.radiance_gate = outputs.OutputGate(written)
    layer.o_proj.register_forward_pre_hook(layer.radiance_gate.before_o_proj)
    return None
