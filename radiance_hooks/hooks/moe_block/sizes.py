"""Up to how many tokens the block is ours."""

import radiance_hooks
from radiance_hooks import ConfigError
from radiance_hooks.hooks.moe_block import HOOK
from radiance_kernels.moe import MoeBlock
from radiance_kernels.moe.block import MOST_TOKENS
from radiance_kernels.moe.four_bit import FourBitExperts

_USUAL_TOKENS = 32
# We save launches, and vLLM's kernels stream weights faster. `benchmarks/moe_block.py` shows where they draw level.
_MOST_BYTES = 1.1e9


def largest_step(block: MoeBlock) -> int:
    chosen = radiance_hooks.options(HOOK)["most_tokens"]
    if not 0 <= chosen <= MOST_TOKENS:
        raise ConfigError(f"the option most_tokens must be from 0 to {MOST_TOKENS}, not {chosen}")
    if chosen or isinstance(block.routed, FourBitExperts):  # whose larger steps run the same GEMMs of ours
        return chosen or _USUAL_TOKENS
    # The share of experts that a token leaves unread.
    unchosen = 1 - block.router.top_k / block.routed.shape[0]
    size = sum(tensor.nbytes for tensor in block.routed.tensors)
    fitting = (tokens for tokens in range(_USUAL_TOKENS + 1) if size * (1 - unchosen**tokens) <= _MOST_BYTES)
    return max(1, *fitting)
