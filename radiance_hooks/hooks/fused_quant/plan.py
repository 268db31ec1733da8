"""The post-load steps. Each returns why its site stays stock, or checks its kernel and sets the site up."""

from typing import Any

import radiance_hooks
from radiance_hooks import LoadContext, binding
from radiance_hooks.binding import compat, names
from radiance_hooks.hooks.fused_quant import sites
from radiance_hooks.linears import describe
from radiance_hooks.linears.inputs import PLAIN, STATIC
from radiance_hooks.linears.producers import check_convolution, check_norm, check_producer
from radiance_hooks.linears.sites import Site, site_for
from radiance_hooks.toolkit import qwen


def input_norm(layer: Any, context: LoadContext) -> str | None:
    return _norm(layer, layer.input_layernorm, qwen.after_input_norm(layer), context)


def mlp_norm(layer: Any, context: LoadContext) -> str | None:
    return _norm(layer, layer.post_attention_layernorm, qwen.after_mlp_norm(layer), context)


def silu_mul(layer: Any, context: LoadContext) -> str | None:
    mlp = qwen.dense_mlp(layer)
    if mlp is None:
        return "the layer has neither a dense MLP nor a shared expert of its own"
    site = _site("silu", {"down_proj": mlp.down_proj}, context)
    if isinstance(site, str):
        return site
    if (
        site.input.group_size
        and names.current_platform.is_cuda_alike()
        and compat.input_quant_key(mlp.down_proj)
    ):
        return "vLLM fuses SiLU-mul with 1x128 quantisation itself"
    width = describe(mlp.down_proj).depth
    check_producer("silu_mul_quant", site.input, context, (width,), lambda draw, m: (draw(m, 2 * width),))
    mlp.act_fn.radiance_silu = sites.SiluMul(site.input)
    return None


def convolutions(layer: Any, context: LoadContext) -> str | None:
    """DFlash2's layers have one around the attention and one around the MLP."""
    if compat.is_compiled(context.model):
        return "Inductor fuses a compiled drafter's convolutions"
    found = [(conv, _site("conv", readers, context)) for conv, readers in qwen.after_convolutions(layer)]
    for conv, site in found:
        if isinstance(site, str):
            return site
        check_convolution(conv, site.input, context)
        conv.radiance_conv = sites.GroupedConv(site.input)
    return None if found else "the layer is not one of DFlash2's"


def gdn_norm(gdn: Any, context: LoadContext) -> str | None:
    site = _site("gdn", {"out_proj": gdn.out_proj}, context)
    if isinstance(site, str):
        return site
    norm = gdn.norm
    if names.current_platform.is_xpu() or not norm.norm_before_gate or norm.group_size is not None:
        return "the gated norm is not the usual one, per head and ahead of the gate"
    packed = compat.packed_gdn_switch(gdn)
    speculating = context.vllm_config.speculative_config is not None
    if speculating and getattr(gdn, packed) and not radiance_hooks.options(sites.HOOK)["gdn_speculative"]:
        return "under speculative decoding vLLM's packed GDN op includes the norm, and is faster"
    width, head = describe(gdn.out_proj).depth, len(norm.weight)
    check_producer(
        *("gdn_norm_quant", site.input, context, (width, head, norm.activation)),
        lambda draw, m: (draw(m, width), draw(m, width), 1 + draw(head) / 4, norm.eps, norm.activation),
    )
    setattr(gdn, packed, False)
    gdn.out_proj.radiance_gdn = sites.GdnNorm(site.input, norm.eps, norm.activation, site.reader)
    return None


def _site(option: str, readers: qwen.Readers | str, context: LoadContext) -> Site | str:
    if isinstance(readers, str):
        return readers
    if not radiance_hooks.options(sites.HOOK)[option]:
        return f"the option {option} is off"
    return site_for(
        sites.HOOK, readers, context, in_eager=(PLAIN,) if option in ("silu", "conv") else (PLAIN, STATIC)
    )


def _norm(layer: Any, norm: Any, readers: qwen.Readers | str, context: LoadContext) -> str | None:
    site = _site("add_rms", readers, context)
    if isinstance(site, str):
        return site
    if qwen.after_convolutions(layer) and site.input != PLAIN:
        return "the convolution reads unquantised activations"
    if getattr(layer, "use_attn_reduce_scatter_for_moe", False):
        return "sequence parallelism gathers the unquantised activations after the norm"
    if getattr(norm, "reduce_inputs", False) or _compiler_fuses_all_reduce(layer, context):
        return "vLLM fuses this norm with the tensor-parallel all-reduce"
    width, keeps_plain = len(norm.weight), bool(site.plain_readers) and site.input != PLAIN
    offset = int(not binding.is_exactly(norm, "RMSNorm"))
    check_producer(
        *("add_rms_quant", site.input, context, (width,)),
        lambda draw, m: (draw(m, width), draw(m, width), draw(width) / 4, norm.variance_epsilon),
        offset=offset,
        keep=keeps_plain,
    )
    check_norm(norm, offset, context)
    site.connect()
    norm.radiance_norm = sites.AddRms(site.input, keeps_plain, site.reader, offset)
    return None


def _compiler_fuses_all_reduce(layer: Any, context: LoadContext) -> bool:
    compilation = context.vllm_config.compilation_config
    passes = compilation.pass_config
    return bool(
        context.vllm_config.parallel_config.tensor_parallel_size > 1
        and compilation.mode
        and not compat.belongs_to_one_model(layer)
        and (passes.fuse_allreduce_rms or getattr(passes, "enable_sp", False))  # 0.35 has no such pass
    )
