"""Up to how many tokens a step is ours."""

import sys
from typing import Any

import radiance_hooks
from radiance_hooks import ConfigError, binding
from radiance_hooks.hooks.moe_block import HOOK
from radiance_hooks.linears import experts
from radiance_kernels.moe import AnyExperts, Experts, plans

_PORTABLE_TOKENS = 32  # beyond these, vLLM's kernels are faster than our portable ones
# Up to this many tokens for an expert, a step is bound by reading the weights, which no back end does faster than ours.
_TOKENS_AN_EXPERT = 32


def largest_step(layer: Any, routed: AnyExperts, top_k: int, count: int, won: int | None = None) -> int:
    """The most tokens of a step that we serve. `count` includes other ranks' experts. `won` is a race's result.

    Without a race, larger steps are measured only against vLLM's Triton experts, in 16 bits and in block FP8.
    """
    cap = radiance_hooks.options(HOOK)["most_tokens"]
    if cap < 0:
        raise ConfigError(f"the option most_tokens must not be negative, but is {cap}")
    bound_by_memory = _TOKENS_AN_EXPERT * count // top_k
    if won and "FlashInfer" in type(experts.back_end_of(layer)).__name__:
        won = min(won, bound_by_memory)  # vLLM tunes that back end only after the race
    if cap or won or not plans.has_pipeline(routed):
        return cap or won or _PORTABLE_TOKENS
    if not isinstance(routed, Experts):  # `w4a16` runs larger steps on the same kernels
        return sys.maxsize
    is_on_triton = binding.is_exactly(experts.back_end_of(layer), "TritonExperts")
    if is_on_triton and routed.scale_rows != 1 and routed.shape[0] == count:
        return sys.maxsize
    return bound_by_memory
