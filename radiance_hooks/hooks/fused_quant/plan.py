"""The post-load steps. Each returns why its site stays stock, or checks its kernel and sets the site up."""

from typing import Any

import radiance_hooks
from radiance_hooks import LoadContext, binding
from radiance_hooks.binding import compat, names
from radiance_hooks.families import family_of, is_measured_when_compiled
from radiance_hooks.families.base import Family, Find, Readers
from radiance_hooks.hooks.fused_quant import residual, sites
from radiance_hooks.linears import all_reduce, describe
from radiance_hooks.linears.inputs import PLAIN, STATIC, InputFormat
from radiance_hooks.linears.producers import check_convolution, check_norm, check_producer, check_quantiser
from radiance_hooks.linears.sites import Site, site_for
from radiance_hooks.toolkit import passes
from radiance_hooks.toolkit.auto import unless_forced


def input_norm(layer: Any, context: LoadContext) -> str | None:
    family = family_of(layer)
    return (
        family
        if isinstance(family, str)
        else _norm(layer, family, "input_layernorm", family.after_input_norm, context)
    )


def mlp_norm(layer: Any, context: LoadContext) -> str | None:
    family = family_of(layer)
    if isinstance(family, str):
        return family
    return _norm(layer, family, "post_attention_layernorm", family.after_mlp_norm, context)


def silu_mul(layer: Any, context: LoadContext) -> str | None:
    if isinstance(family := family_of(layer), str):
        return family
    if (found := family.activation(layer)) is None:
        return "the layer has neither a dense MLP nor a shared expert of its own"
    activation, down = found
    if isinstance(site := _site("silu", {"down_proj": down}, context, family), str):
        return site
    # These MLPs ask vLLM for a fused kernel first, and then never call the activation.
    asks_vllm = not binding.is_exactly(layer.mlp, "Qwen3MLP") and names.current_platform.is_cuda_alike()
    if asks_vllm and site.input.group_size and compat.input_quant_key(down):
        return "vLLM fuses SiLU-mul with 1x128 quantisation itself"
    width = describe(down).depth
    check_producer("silu_mul_quant", site.input, context, (width,), lambda draw, m: (draw(m, 2 * width),))
    activation.radiance_silu = sites.SiluMul(site.input)
    return None


def convolutions(layer: Any, context: LoadContext) -> str | None:
    """Fuses DFlash2's convolutions. A layer has one around the attention and one around the MLP."""
    if isinstance(family := family_of(layer), str):
        return family
    if compat.is_compiled(context.model):
        return "Inductor fuses a compiled drafter's convolutions"
    found = [(conv, _site("conv", readers, context)) for conv, readers in family.convolutions(layer)]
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


def _site(
    option: str, readers: Readers | str, context: LoadContext, family: Family | None = None
) -> Site | str:
    if isinstance(readers, str):
        return readers
    if not radiance_hooks.options(sites.HOOK)[option]:
        return f"the option {option} is off"
    chained: tuple[InputFormat, ...] = (PLAIN,) if option in ("silu", "conv") else (PLAIN, STATIC)
    if not compat.is_compiled(context.model):
        return site_for(sites.HOOK, readers, context, chained)
    if not (family and family.chains_when_compiled):
        return site_for(sites.HOOK, readers, context)
    site = site_for(sites.HOOK, readers, context, chained)
    if isinstance(site, str) or is_measured_when_compiled(context):
        return site
    return unless_forced(sites.HOOK, "its gain is not measured in this compiled model", may_gain=True) or site


def _norm(layer: Any, family: Family, name: str, find: Find, context: LoadContext) -> str | None:
    if isinstance(site := _site("add_rms", find(layer), context, family), str):
        return site
    norm, offset = getattr(layer, name), family.norm_offset
    if family.convolutions(layer) and site.input != PLAIN:
        return "the convolution reads unquantised activations"
    if getattr(layer, "use_attn_reduce_scatter_for_moe", False):
        return "sequence parallelism gathers the unquantised activations after the norm"
    if _compiler_fuses_all_reduce(layer, context):
        return "vLLM's compiler fuses this norm with the tensor-parallel all-reduce"
    if reason := all_reduce.why_unknown(sites.HOOK, norm):
        return reason
    width, keeps_plain = len(norm.weight), bool(site.plain_readers) and site.input != PLAIN
    check_producer(
        *("add_rms_quant", site.input, context, (width,)),
        lambda draw, m: (draw(m, width), draw(m, width), draw(width) / 4, norm.variance_epsilon),
        offset=offset,
        keep=keeps_plain,
    )
    check_norm(norm, offset, context)
    if getattr(norm, "reduce_inputs", False) and site.input.dynamic:
        check_quantiser(site.input, width, context)
    if not family.adds_in_norm and not passes.not_compiled(context):
        passes.register(sites.HOOK, "residual", residual.fold_sums)
    site.connect()
    norm.radiance_norm = sites.AddRms(site.input, keeps_plain, site.reader, offset)
    return None


def _compiler_fuses_all_reduce(layer: Any, context: LoadContext) -> bool:
    compilation = context.vllm_config.compilation_config
    fusions = compilation.pass_config
    return bool(
        context.vllm_config.parallel_config.tensor_parallel_size > 1
        and compilation.mode
        and not compat.belongs_to_one_model(layer)
        and (fusions.fuse_allreduce_rms or getattr(fusions, "enable_sp", False))  # 0.35 has no such pass
    )
