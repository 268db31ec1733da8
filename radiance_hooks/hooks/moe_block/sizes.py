"""Up to how many tokens a step is ours."""

import sys
from typing import Any

import radiance_hooks
from radiance_hooks import ConfigError, binding
from radiance_hooks.hooks.moe_block import HOOK
from radiance_hooks.linears import experts
from radiance_kernels.moe import Experts, MoeBlock

_PORTABLE_TOKENS = 32  # beyond these, vLLM's kernels are faster than our portable ones
# Up to so many tokens for an expert, a step is bound by reading the weights, which no back end does faster than ours.
_TOKENS_AN_EXPERT = 32


def largest_step(layer: Any, block: MoeBlock, won: int | None = None) -> int:
    """`won` is a race's answer.

    Without one, larger steps are measured only beside vLLM's Triton experts, in 16 bits and in block FP8.
    """
    cap, routed = radiance_hooks.options(HOOK)["most_tokens"], block.routed
    if cap < 0:
        raise ConfigError(f"the option most_tokens must not be negative, but is {cap}")
    if cap or won or not block.has_pipeline:
        return cap or won or _PORTABLE_TOKENS
    if not isinstance(routed, Experts):  # `w4a16` runs larger steps on the same kernels
        return sys.maxsize
    if routed.scale_rows != 1 and binding.is_exactly(experts.back_end_of(layer), "TritonExperts"):
        return sys.maxsize
    return _TOKENS_AN_EXPERT * routed.shape[0] // block.router.top_k
