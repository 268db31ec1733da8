"""The post-load steps. Each returns why its layer stays plain, or packs it."""

from typing import Any

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

import radiance_hooks
from radiance_hooks import LoadContext
from radiance_hooks.hooks.packed_bf16 import HOOK, check
from radiance_hooks.hooks.packed_bf16.method import PackedMethod
from radiance_hooks.linears import describe
from radiance_hooks.linears.plain import Plain
from radiance_hooks.toolkit import obstacles
from radiance_hooks.toolkit.auto import unless_forced
from radiance_kernels.gemm.packed_bf16 import TooManyExceptions, pack, unpackable

# Not routers, convolutions and in_proj_ba: they are small, and fused kernels read their weights directly.
_PROJECTIONS = {
    *("qkv_proj", "q_proj", "k_proj", "v_proj", "o_proj", "in_proj_qkvz", "out_proj"),
    *("gate_up_proj", "gate_proj", "up_proj", "down_proj", "fc"),
}
_PLAIN_HEADS = ("UnquantizedEmbeddingMethod", "UnquantizedLinearMethod")
_OBSTACLES = (
    obstacles.offloading,
    obstacles.batch_invariance,
    obstacles.shared_storage,
    obstacles.no_kernels,
)


def linear(layer: Any, context: LoadContext) -> str | None:
    if reason := _objection(context):
        return reason
    if not isinstance(describe(layer), Plain):
        return "the linear is quantised, or runs on a method of its own"
    if context.name.rpartition(".")[2] not in _PROJECTIONS:
        return "the linear is not one of the language model's large projections"
    if "shared_expert" in context.name:
        return "the MoE kernels read a shared expert's plain weights"
    return _pack([layer], "linear", context)


def head(layer: Any, context: LoadContext) -> str | None:
    """A tied head and its embedding share one packed weight."""
    if reason := _objection(context):
        return reason
    if isinstance(layer.quant_method, PackedMethod):
        return None
    if type(layer.quant_method).__name__ not in _PLAIN_HEADS:
        return "the head or the embedding is quantised"
    modules = list(context.model.modules())
    tied = [
        module
        for module in modules
        if isinstance(module, VocabParallelEmbedding) and getattr(module, "weight", None) is layer.weight
    ]
    if not any(getattr(module, "lm_head", None) in tied for module in modules):
        return "the embedding is not the model's lm_head, so a step usually reads only a few of its rows"
    if context.vllm_config.speculative_config is not None:
        return "a drafter may share the head, and draft_head reads its plain rows"
    if context.model_config.head_dtype != context.model_config.dtype:
        return f"vLLM reads the head's plain weight for logits in {context.model_config.head_dtype}"
    return _pack(tied, "head", context)


def _objection(context: LoadContext) -> str | None:
    """Why no layer of this model is packed."""
    config, kind = context.vllm_config, context.model_config.hf_config.model_type
    if reason := unless_forced(HOOK, "it is off by default, because its speed is not yet measured"):
        return reason
    if config.lora_config is not None:
        return "LoRA is enabled, and its layers read the plain weights"
    if config.weight_transfer_config is not None:
        return "weight transfer may write into the plain weights"
    if reason := obstacles.first(context, *_OBSTACLES):
        return reason
    if context.model_config.runner_type == "pooling":
        return "a pooling model has no decode steps"
    if context.is_draft and config.speculative_config.method != "mtp":
        return "a drafter other than MTP may read its plain weights"
    if kind not in radiance_hooks.options(HOOK)["model_types"]:
        return f"a {kind} model may read its plain weights. If it does not, add it to the option model_types"
    return None


def _pack(layers: list[Any], site: str, context: LoadContext) -> str | None:
    """The parameter stays the same object, so nothing that holds it keeps the plain weight alive."""
    parameter = layers[0].weight
    if reason := unpackable(parameter):
        return reason
    # Otherwise the packed words would be cut from the block that the previous layer freed, and pin all of it.
    torch.cuda.empty_cache()
    try:
        packed = pack(parameter.data)
    except TooManyExceptions as error:
        return f"{context.name} stays plain: {error}"
    biases = {None, *(getattr(layer, "bias", None) for layer in layers)}
    most_tokens = context.vllm_config.scheduler_config.max_num_batched_tokens
    gemm = check.checked_gemm(packed, parameter.data, biases, most_tokens)
    if site == "head":
        check.check_lookup(packed, parameter.data)
    parameter.data = packed.data
    for layer in layers:
        layer.quant_method = PackedMethod(gemm, context.name, site)
        layer.use_skinny_gemm = layer.use_fused_embedding = False  # these kernels of vLLM's read plain rows
    return None
