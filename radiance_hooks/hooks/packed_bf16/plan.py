"""The post-load steps. Each returns why its layer stays plain, or packs it."""

from typing import Any

import torch

from radiance_hooks import LoadContext, binding
from radiance_hooks.binding import compat
from radiance_hooks.engine.errors import Unconcerned
from radiance_hooks.hooks.packed_bf16 import HOOK, check, policy, state_dict
from radiance_hooks.hooks.packed_bf16.method import PackedMethod
from radiance_hooks.linears import describe
from radiance_hooks.linears.attach import attach
from radiance_hooks.linears.check import check_gemm
from radiance_hooks.linears.packed_bf16 import PackedBf16, PackedBf16Gemm
from radiance_hooks.linears.plain import Plain
from radiance_hooks.linears.race import race_gemm
from radiance_hooks.toolkit import repacked
from radiance_kernels.formats.packed_bf16 import TooManyExceptions, pack, unpackable
from radiance_kernels.formats.packed_bf16.layout import words_for

# Not routers, convolutions and in_proj_ba: they are small, and fused kernels read their weights directly.
_PROJECTIONS = {
    *("qkv_proj", "q_proj", "k_proj", "v_proj", "o_proj", "in_proj_qkvz", "out_proj"),
    *("gate_up_proj", "gate_proj", "up_proj", "down_proj", "fc"),
}
_MOST_SPARE = 2**31  # bytes of freed weights that torch may keep. Releasing them after each layer is slow.


def linear(layer: Any, context: LoadContext) -> str | None:
    if reason := policy.objection(context):
        return reason
    if not isinstance(describe(layer), Plain):
        return Unconcerned("the weights are quantised, or run on a method of their own")
    if context.name.rpartition(".")[2] not in _PROJECTIONS:
        return "the linear is not one of the language model's large projections"
    if "shared_expert" in context.name:
        return "the MoE kernels read a shared expert's plain weights"
    return _pack([layer], "linear", context)


def head(layer: Any, context: LoadContext) -> str | None:
    """A tied head and its embedding share one packed weight."""
    if reason := policy.objection(context):
        return reason
    if isinstance(layer.quant_method, PackedMethod):
        return None
    if not compat.is_unquantised(layer):
        return "the head or the embedding is quantised"
    modules = list(context.model.modules())
    tied = [
        module
        for module in modules
        if binding.is_a(module, "VocabParallelEmbedding") and getattr(module, "weight", None) is layer.weight
    ]
    if not any(getattr(module, "lm_head", None) in tied for module in modules):
        return Unconcerned(
            "the embedding is not the model's lm_head, so a step usually reads only a few of its rows"
        )
    if context.vllm_config.speculative_config is not None:
        return "a drafter may share the head, and draft_head reads its plain rows"
    if context.model_config.head_dtype != context.model_config.dtype:
        return f"vLLM reads the head's plain weight for logits in {context.model_config.head_dtype}"
    return _pack(tied, "head", context)


def _pack(layers: list[Any], site: str, context: LoadContext) -> str | None:
    """The parameter stays the same object, so nothing that holds it keeps the plain weight alive."""
    parameter = layers[0].weight
    if reason := unpackable(parameter):
        return reason
    if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > _MOST_SPARE:
        torch.cuda.empty_cache()
    try:
        packed = pack(parameter.data, _fresh_words(parameter) if site == "linear" else None)
    except TooManyExceptions as error:
        return f"{context.name} stays plain: {error}"
    except torch.OutOfMemoryError:
        return f"{context.name} stays plain: the card has no room for a packed copy beside it"
    biases = {None, *(getattr(layer, "bias", None) for layer in layers)}
    most_tokens = context.vllm_config.scheduler_config.max_num_batched_tokens
    gemm = PackedBf16Gemm([packed.data], packed.rows, parameter.dtype, packed.depth)
    if isinstance(choices := race_gemm(HOOK, describe(layers[-1]), gemm, context), str):
        return choices
    check.check_packed(
        gemm.checked([packed.data], biases, most_tokens, choices), packed, parameter.data, most_tokens
    )
    check_gemm(Plain(layers[-1]), gemm, [packed.data], context)
    if site == "head":
        check.check_lookup(packed, parameter.data)
    parameter.data = packed.data
    compat.reload_by_layers(context.model)
    for layer in layers:
        layer.quant_method = PackedMethod(context.name, packed.data)
        attach(PackedBf16(layer, layer.quant_method), gemm, HOOK, site=site)
        layer.register_state_dict_post_hook(state_dict.plain_weight_or_refusal)
        repacked.protect(context.model, layer, HOOK, can_be_saved=True)
        layer.use_skinny_gemm = layer.use_fused_embedding = False  # these kernels of vLLM's read plain rows
    return None


def _fresh_words(weight: torch.Tensor) -> torch.Tensor | None:
    """While a model loads, torch hands out a freed block whole if it is at most 20 MiB too large.

    That would undo a small linear's saving. Torch keeps freed blocks by stream, so another stream has none.
    """
    if not weight.is_cuda:
        return None
    with torch.cuda.stream(torch.cuda.Stream(weight.device)):
        return weight.new_empty(words_for(*weight.shape), dtype=torch.int32)
