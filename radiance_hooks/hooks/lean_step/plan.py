"""Whether a model runner qualifies, and how much of its work can be spared."""

import math
from typing import Any

import torch

import radiance_hooks
from radiance_hooks.binding import names
from radiance_hooks.hooks.lean_step import HOOK, launches, metadata
from radiance_hooks.hooks.lean_step.graphs import Replay
from radiance_hooks.hooks.lean_step.head import HeadGraph, can_hold_head
from radiance_hooks.hooks.lean_step.steps import Steps
from radiance_hooks.toolkit.auto import unmeasured


def take_over(runner: Any) -> None:
    """Runs whenever the runner has set up a KV cache, so nothing that was kept for an older one survives."""
    steps = None
    if reason := unmeasured(HOOK) or _obstacle(runner):
        radiance_hooks.skipped(HOOK, reason)
    else:
        steps = _steps(runner)
        if radiance_hooks.options(HOOK)["direct_launch"]:
            launches.shorten_runners_kernels()
        # vLLM's warm-up need not decode one batch twice, and the check at start-up comes straight after it.
        radiance_hooks.fired(HOOK, site="runner")
    for part in (runner, runner.model_state, runner.block_tables, runner.input_buffers, runner.speculator):
        if part is not None:
            part.radiance_steps = steps


def _obstacle(runner: Any) -> str | None:
    parallel, cache, model = runner.parallel_config, runner.cache_config, runner.model_config
    drafts, state = runner.speculative_config, type(runner.model_state)
    unsupported = {
        "pipeline parallelism": runner.use_pp,
        "data parallelism": runner.dp_size > 1 or parallel.enable_elastic_ep,
        "context parallelism": runner.use_dcp or runner.pcp_manager is not None,
        "micro-batching": parallel.use_ubatching,
        "adaptive verification": runner.adaptive_verification is not None,
        "fast prefill": cache.kv_sharing_fast_prefill,
        "ReplaySSM or RecoverSSM": cache.use_replayssm or cache.use_kda_recoverssm,
        "pooling models": runner.is_pooling_model,
        "encoder-decoder models": runner.is_encoder_decoder,
        "attention masks that depend on the prompt": model.is_mm_prefix_lm or model.rswa_window is not None,
        "VLLM_BATCH_INVARIANT": names.envs.VLLM_BATCH_INVARIANT,
        f"the model state {state.__name__}": state
        not in (names.DefaultModelState, names.MambaHybridModelState),
        "speculative decoding other than MTP": drafts and type(runner.speculator) is not names.MTPSpeculator,
    }
    return next((f"it does not support {name}" for name, used in unsupported.items() if used), None)


def _steps(runner: Any) -> Steps:
    groups = [group for groups in runner.attn_groups for group in groups if group.metadata_builders]
    reason = metadata.obstacle(groups)
    if runner.block_tables.has_sliding_window_groups:
        reason = "the block table of a sliding window changes in every step"
    if reason:
        radiance_hooks.skipped(HOOK, f"attention metadata is built in every step: {reason}", partly=True)
    specs = [group.kv_cache_spec for group in groups if isinstance(group.kv_cache_spec, names.MambaSpec)]
    block_sizes = [spec.block_size for spec in specs if runner.cache_config.enable_prefix_caching]
    has_graphs = radiance_hooks.options(HOOK)["graphs"]
    stream = torch.cuda.Stream(runner.device) if has_graphs and runner.device.type == "cuda" else None
    return Steps(
        inputs_graph=Replay("inputs_graph", stream) if has_graphs else None,
        head_graph=HeadGraph(runner, stream) if has_graphs and can_hold_head(runner) else None,
        groups=None if reason else groups,
        mamba_block=math.gcd(*block_sizes),
        unsettled_drafts=runner.num_speculative_steps * runner.vllm_config.max_concurrent_batches,
        plain_sampler=type(runner.sampler) is names.Sampler
        and not (runner.speculator or runner.batch_sharder),
        connector=runner.vllm_config.kv_transfer_config is not None,
    )
