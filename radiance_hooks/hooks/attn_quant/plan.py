"""The post-load step for the forward wrapper, which serves Qwen's gated attention, compiled or not."""

from typing import Any

from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8StaticTensorSym, kNvfp4Dynamic
from vllm.model_executor.models.qwen3_next import Qwen3NextAttention

from radiance_hooks import LoadContext
from radiance_hooks.hooks.attn_quant import HOOK, outputs, policy
from radiance_hooks.hooks.fp8_input import obstacle, scheme_for
from radiance_hooks.toolkit import compat


def output_gate(layer: Any, context: LoadContext) -> str | None:
    if type(layer).forward is not Qwen3NextAttention.forward:
        return f"{type(layer).__name__} has a forward pass of its own"
    if not layer.attn_output_gate:
        return "the attention has no output gate"
    key = compat.input_quant_key(layer.o_proj)
    if key == kFp8StaticTensorSym:
        if getattr(layer, "use_fused_output_gate", False):
            return "vLLM fuses the gate with static FP8 quantisation itself"
        if reason := obstacle(context) or policy.unwanted("static FP8"):
            return reason
        layer.radiance_gate = outputs.StaticGate()
    elif key == kNvfp4Dynamic:
        if reason := obstacle(context) or policy.unwanted("NVFP4"):
            return reason
        layer.radiance_gate = outputs.Nvfp4Gate()
    else:
        scheme = scheme_for(HOOK, layer.o_proj, "o_proj", context)
        if isinstance(scheme, str):
            return scheme
        layer.radiance_gate = outputs.OutputGate(scheme)
    return None
