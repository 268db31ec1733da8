"""When to advise ReplaySSM. `benchmarks/gdn.py` times both caches."""

from typing import Any

from radiance_hooks.binding import compat
from radiance_hooks.hooks.gdn_decode import HOOK
from radiance_hooks.toolkit import advice
from radiance_kernels.gdn.decode import MOST_TOKENS

_FROM_REQUESTS = {True: 1, False: 8}  # with drafts, and without


def consider_replayssm(config: Any) -> None:
    drafts, parallel = compat.verified_drafts(config), config.parallel_config
    least = _FROM_REQUESTS[drafts > 0]
    is_allowed = (
        not compat.why_not_since_036(HOOK, "replayssm")
        and config.model_config.supports_replayssm
        and drafts < MOST_TOKENS
        and parallel.pipeline_parallel_size == 1
        and not (config.kv_transfer_config or parallel.use_ubatching)
        and not config.mamba_config.enable_stochastic_rounding
    )
    if is_allowed and not config.cache_config.use_replayssm and config.scheduler_config.max_num_seqs >= least:
        advice.flags["--use-replayssm"] = (
            "it saves writing a state for every draft"
            if drafts
            else f"it saves writing the state in every step, which is faster from {least} requests on"
        )
