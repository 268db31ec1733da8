"""The post-load steps. Each returns why its site stays stock, or sets the site up."""

from typing import Any

from vllm.model_executor.layers.activation import SiluAndMul
from vllm.platforms import current_platform

import radiance_hooks
from radiance_hooks import LoadContext
from radiance_hooks.hooks.fp8_input import Scheme, accepted_by, scheme_for
from radiance_hooks.hooks.fused_quant import sites
from radiance_hooks.toolkit import compat

# The families whose forward passes reach our seams and hand the result to nothing but the linears.
_KNOWN_LAYERS = (
    "vllm.model_executor.models.qwen3_next",
    "vllm.model_executor.models.qwen3_5",
    "vllm.models.qwen3_5.nvidia.model",
    "vllm.models.qwen3_5.amd.model",
)


def input_norm(layer: Any, context: LoadContext) -> str | None:
    gdn = getattr(layer, "linear_attn", None)
    linear, label = (
        (layer.self_attn.qkv_proj, "qkv_proj") if gdn is None else (gdn.in_proj_qkvz, "in_proj_qkvz")
    )
    scheme = _norm_scheme(layer, "input_layernorm", linear, label, context)
    if isinstance(scheme, str):
        return scheme
    keeps_plain = False
    if gdn is not None and accepted_by(gdn.in_proj_ba, "in_proj_ba") != scheme:
        keeps_plain = True
        gdn.in_proj_ba.register_forward_pre_hook(sites.take_plain)
    layer.input_layernorm.radiance_norm = sites.AddRms(scheme, keeps_plain)
    return None


def mlp_norm(layer: Any, context: LoadContext) -> str | None:
    if not compat.is_dense_mlp(layer.mlp):
        return "the MoE router and experts read unquantised activations"
    scheme = _norm_scheme(layer, "post_attention_layernorm", layer.mlp.gate_up_proj, "gate_up_proj", context)
    if isinstance(scheme, str):
        return scheme
    layer.post_attention_layernorm.radiance_norm = sites.AddRms(scheme, keeps_plain=False)
    return None


def silu_mul(layer: Any, context: LoadContext) -> str | None:
    mlp = getattr(layer.mlp, "shared_expert", layer.mlp)
    if not compat.is_dense_mlp(mlp) or type(mlp.act_fn) is not SiluAndMul:
        return "the layer has neither a dense MLP nor a shared expert of its own"
    scheme = _scheme("silu", mlp.down_proj, "down_proj", context)
    if isinstance(scheme, str):
        return scheme
    if scheme.group_size is not None and current_platform.is_cuda_alike():
        return "vLLM fuses SiLU-mul with 1x128 quantisation itself"
    mlp.act_fn.radiance_silu = sites.SiluMul(scheme)
    return None


def gdn_norm(gdn: Any, context: LoadContext) -> str | None:
    scheme = _scheme("gdn", gdn.out_proj, "out_proj", context)
    if isinstance(scheme, str):
        return scheme
    if current_platform.is_xpu() or not gdn.norm.norm_before_gate or gdn.norm.group_size is not None:
        return "the gated norm is not the usual one, per head and ahead of the gate"
    packed = compat.packed_gdn_switch(gdn)
    speculating = context.vllm_config.speculative_config is not None
    if speculating and getattr(gdn, packed) and not radiance_hooks.options(sites.HOOK)["gdn_speculative"]:
        return "under speculative decoding vLLM's packed GDN op includes the norm, and is faster"
    setattr(gdn, packed, False)
    gdn.out_proj.radiance_gdn = sites.GdnNorm(scheme, gdn.norm.eps, gdn.norm.activation)
    return None


def _scheme(option: str, linear: Any, label: str, context: LoadContext) -> Scheme | str:
    if not radiance_hooks.options(sites.HOOK)[option]:
        return f"the option {option} is off"
    return scheme_for(sites.HOOK, linear, label, context)


def _norm_scheme(layer: Any, norm: str, linear: Any, label: str, context: LoadContext) -> Scheme | str:
    if type(layer).__module__ not in _KNOWN_LAYERS:
        return f"{type(layer).__module__}.{type(layer).__name__} is not a decoder layer that this hook knows"
    scheme = _scheme("add_rms", linear, label, context)
    if isinstance(scheme, str):
        return scheme
    if layer.use_attn_reduce_scatter_for_moe:
        return "sequence parallelism gathers the unquantised activations after the norm"
    if getattr(getattr(layer, norm), "reduce_inputs", False) or _compiler_fuses_all_reduce(layer, context):
        return "vLLM fuses this norm with the tensor-parallel all-reduce"
    return scheme


def _compiler_fuses_all_reduce(layer: Any, context: LoadContext) -> bool:
    compilation = context.vllm_config.compilation_config
    return bool(
        context.vllm_config.parallel_config.tensor_parallel_size > 1
        and compilation.mode
        and type(layer).__module__.startswith("vllm.model_executor.")  # the others are never compiled
        and (compilation.pass_config.fuse_allreduce_rms or compilation.pass_config.enable_sp)
    )
