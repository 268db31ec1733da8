"""The post-load steps. Each returns why its layer stays as it is, or gives it our GEMM."""

import copy
from typing import Any

from radiance_hooks import LoadContext, families
from radiance_hooks.binding import compat
from radiance_hooks.engine.errors import Unconcerned
from radiance_hooks.hooks.bf16_gemm import HOOK
from radiance_hooks.linears import describe
from radiance_hooks.linears.attach import attach
from radiance_hooks.linears.packed_bf16 import PackedBf16
from radiance_hooks.linears.plain import Plain
from radiance_hooks.linears.race import proven_gemm
from radiance_hooks.toolkit import obstacles
from radiance_hooks.toolkit.auto import why_off_in_this_server
from radiance_kernels.formats import plain

_OBSTACLES = (obstacles.lora, obstacles.batch_invariance, obstacles.offloading, obstacles.no_kernels)
# Not routers and gates: they are tiny, and fused kernels read their weights directly.
_PROJECTIONS = (
    "fc",
    "qkv_proj",
    "o_proj",
    "gate_up_proj",
    "down_proj",
    "kernel_projection",
    "hidden_projection",
)


def drafters_linear(layer: Any, context: LoadContext) -> str | None:
    if not context.is_draft:
        return Unconcerned("it takes only the output head and a drafter's linears")
    if context.name.rpartition(".")[2] not in _PROJECTIONS or "shared_expert" in context.name:
        return "the linear is not one of the drafter's projections"
    if reason := compat.why_never_drafts(context.vllm_config.speculative_config):
        return reason
    return _take(layer, "drafter", context)


def head(layer: Any, context: LoadContext) -> str | None:
    if context.is_draft:  # vLLM is about to drop this head, and our GEMM would keep its weights alive
        return Unconcerned("a drafter usually gets the target's head")
    if not any(getattr(module, "lm_head", None) is layer for module in context.model.modules()):
        return Unconcerned("the embedding is not the model's lm_head")
    if context.model_config.head_dtype != context.model_config.dtype:
        return f"vLLM computes the logits in {context.model_config.head_dtype} itself"
    return _take(layer, "head", context)


def _take(layer: Any, site: str, context: LoadContext) -> str | None:
    linear = describe(layer)
    if isinstance(linear, PackedBf16):
        return "packed_bf16 runs the layer instead"
    if not isinstance(linear, Plain):
        return "the layer is quantised, or runs on a method of its own"
    if reason := obstacles.first(context, *_OBSTACLES) or plain.why_unfit(layer.weight):
        return reason
    if layer.weight.dtype != context.model_config.dtype:
        return f"its weight is {layer.weight.dtype}, unlike the activations"
    is_measured = families.is_measured_when_compiled(context)
    if reason := why_off_in_this_server(HOOK, context.vllm_config, even_compiled=is_measured):
        return reason
    if isinstance(gemm := proven_gemm(HOOK, linear, context), str):
        return gemm
    layer.quant_method = copy.copy(layer.quant_method)  # layers may share one
    attach(describe(layer), gemm, HOOK, site=site)
    return None
