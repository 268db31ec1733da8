"""A KV cache that is just large enough for the measures, so that several arms fit on one card."""

import dataclasses
import functools
import math
from typing import Any

from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config
from vllm.v1.engine import core

from radiance_hooks.bench import traffic
from radiance_hooks.binding import compat


@dataclasses.dataclass(frozen=True)
class Demand:
    """What the KV cache must hold."""

    batch: int
    decoded: int  # tokens that a request of the batch reaches
    clients: tuple[int, ...]
    shared: int  # tokens of a conversation that the clients have in common


def fix_cache(demand: Demand) -> None:
    """Makes an engine that starts in this process take just the cache that it needs."""
    plan = compat.cache_planner(core)
    setattr(core, plan.__name__, functools.partial(_plan_cache, plan, demand))


def _plan_cache(plan: Any, demand: Demand, config: Any, layers: Any, memory: Any, *rest: Any) -> Any:
    """Just enough blocks for the measure that needs most."""
    plenty, context = [2**42] * len(memory), config.model_config.max_model_len
    draft = plan(config, layers, plenty, *rest)[0]

    def only(groups: list[Any]) -> Any:
        return dataclasses.replace(draft, kv_cache_groups=groups)

    def at_most(length: int, groups: list[Any]) -> int:
        """The blocks that vLLM allows for one request."""
        config.model_config.max_model_len = length
        fitting = get_max_concurrency_for_kv_cache_config(config, only(groups)) if groups else math.inf
        config.model_config.max_model_len = context
        return round(draft.num_blocks / fitting)

    attention = [group for group in draft.kv_cache_groups if not only([group]).has_mamba_layers]
    recurrent = len(draft.kv_cache_groups) - len(attention)
    # ReplaySSM keeps no state for each draft. One is left as a margin.
    drafts = config.num_speculative_tokens
    for_drafts = min(drafts, 1) if config.cache_config.use_replayssm else drafts

    def blocks(length: int) -> int:
        """The blocks that a request really holds. vLLM's bound has more recurrent states, and two arms might not fit.

        With prefix caching, a request holds one further state while it crosses the end of a block.
        """
        crosses = bool(config.cache_config.enable_prefix_caching) and length >= config.cache_config.block_size
        return at_most(length, attention) + recurrent * (1 + for_drafts + crosses)

    sharing = traffic.shared_prefixes(config.model_config.get_vocab_size(), context)
    needs = [demand.batch * blocks(demand.decoded), at_most(context, draft.kv_cache_groups)]
    needs.append(sum(blocks(len(request.prompt) + request.output) for request in sharing))
    shared = demand.shared and 2 * blocks(demand.shared)
    for clients in demand.clients:
        lengths = sorted(map(sum, traffic.mixed_lengths(clients, context)))
        needs.append(sum(map(blocks, lengths[-clients:])) + shared)
    spare = blocks(min(demand.decoded, traffic.FULL_LENGTH)) + 1
    config.cache_config.num_gpu_blocks_override = max(needs) + spare
    return plan(config, layers, plenty, *rest)
