"""Whether a model runner qualifies, and how much of its work can be spared."""

import math
from typing import Any

import torch

import radiance_hooks
from radiance_hooks import binding
from radiance_hooks.binding import compat, names
from radiance_hooks.hooks.lean_step import HOOK, launches, metadata
from radiance_hooks.hooks.lean_step.drafting import DraftGraphs, can_hold_drafter
from radiance_hooks.hooks.lean_step.graphs import Replay
from radiance_hooks.hooks.lean_step.head import HeadGraph, can_hold_head
from radiance_hooks.hooks.lean_step.steps import Steps
from radiance_hooks.toolkit.auto import why_off_on_this_card


def take_over(runner: Any) -> None:
    """Runs whenever the runner has set up a KV cache, so nothing that was kept for an older one survives."""
    steps = None
    if reason := why_off_on_this_card(HOOK) or _obstacle(runner):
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
    is_mtp = type(runner.speculator) is names.MTPSpeculator
    is_other = binding.is_exactly(runner.speculator, *binding.group("other_speculators"))
    unsupported = {
        "pipeline parallelism": runner.use_pp,
        "elastic expert parallelism": parallel.enable_elastic_ep,
        "context parallelism": runner.use_dcp or runner.pcp_manager is not None,
        "micro-batching": parallel.use_ubatching,
        "fast prefill": cache.kv_sharing_fast_prefill,
        "RecoverSSM": cache.use_kda_recoverssm,
        "pooling models": runner.is_pooling_model,
        "encoder-decoder models": runner.is_encoder_decoder,
        "attention masks that depend on the prompt": model.is_mm_prefix_lm or model.rswa_window is not None,
        "VLLM_BATCH_INVARIANT": names.envs.VLLM_BATCH_INVARIANT,
        f"the model state {state.__name__}": state
        not in (
            names.DefaultModelState,
            names.MambaHybridModelState,
            *binding.imported("Qwen4ExpModelState"),
        ),
        "speculative decoding other than MTP, DFlash and EAGLE": drafts and not (is_mtp or is_other),
        "ReplaySSM for layers other than GDN": cache.use_replayssm
        and any(
            isinstance(group.kv_cache_spec, names.MambaSpec) and metadata.obstacle([group])
            for group in _groups(runner)
        ),
    }
    if name := next((name for name, used in unsupported.items() if used), None):
        return f"it does not support {name}"
    reasons = (
        binding.is_a(runner.model_state, "Qwen4ExpModelState")
        and compat.why_not_since_036(HOOK, "flash_next_state"),
        cache.use_replayssm and compat.why_not_since_036(HOOK, "replayssm"),
        is_other and compat.why_not_since_036(HOOK, "other_speculators"),
        runner.adaptive_verification is not None and compat.why_not_since_036(HOOK, "adaptive_verification"),
    )
    return next((str(reason) for reason in reasons if reason), None)


def _groups(runner: Any) -> list[Any]:
    return [group for groups in runner.attn_groups for group in groups if group.metadata_builders]


def _steps(runner: Any) -> Steps:
    # A DFlash drafter builds its own attention metadata, from the block tables that the runner has gathered.
    apart = (
        runner.speculator.draft_attn_layer_names
        if binding.is_a(runner.speculator, "DFlashSpeculator")
        else set()
    )
    drafters_tables = [
        apart.issuperset(group.layer_names) for group in runner.kv_cache_config.kv_cache_groups
    ]
    groups = [group for group in _groups(runner) if not apart.issuperset(group.layer_names)]
    reason, reaches = metadata.obstacle(groups), runner.block_tables.sliding_window_reach.tolist()
    if getattr(runner.model_state, "uses_ngram_embedding", False):
        reason = "the n-gram embedding has a state of its own"
    if any(reach and not is_drafters for reach, is_drafters in zip(reaches, drafters_tables, strict=True)):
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
        draft_graphs=DraftGraphs(stream) if has_graphs and can_hold_drafter(runner) else None,
        drafters_tables=drafters_tables,
        groups=None if reason else groups,
        mamba_block=math.gcd(*block_sizes),
        unsettled_drafts=runner.num_speculative_steps * runner.vllm_config.max_concurrent_batches,
        plain_sampler=type(runner.sampler) is names.Sampler
        and not (runner.speculator or runner.batch_sharder),
        connector=runner.vllm_config.kv_transfer_config is not None,
    )
