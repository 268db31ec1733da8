"""Points a loaded drafter at a head of its own, or says why the head that it was given cannot be copied."""

import math
from typing import Any

import torch
from vllm import distributed
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

import radiance_hooks
from radiance_hooks.hooks.draft_head import HOOK
from radiance_hooks.hooks.draft_head.head import Coarse, DraftHead, Shard
from radiance_hooks.hooks.draft_head.plan import Wanted
from radiance_hooks.toolkit.idle import stand_idle
from radiance_kernels.draft import coarse_pass

# Stock's time hardly grows with the batch. Four times what 32 tokens take us is still less than it.
MOST_TOKENS = 128


def swap_head(speculator: Any, wanted: Wanted) -> None:
    model, config = speculator.model, speculator.vllm_config
    full = getattr(model.lm_head, "base_layer", model.lm_head)  # the drafter never uses a LoRA adapter
    if reason := _unfit(model, full, config.speculative_config):
        stand_idle(HOOK, reason, layers=1)
        return
    vocabulary = model.logits_processor.org_vocab_size
    head = DraftHead(
        _shard(full, vocabulary), vocabulary, wanted.listed, wanted.coarse and Coarse(*wanted.coarse)
    )
    head.warm_up(config.scheduler_config.max_num_seqs)
    dtype, facts = (
        config.model_config.head_dtype,
        {"mode": head.mode, "rows": head.row_count, "bytes": head.nbytes},
    )

    stock_logits, most_tokens = model.compute_logits, MOST_TOKENS if head.mode == "coarse" else math.inf

    def compute_logits(hidden_states: torch.Tensor, spec_step_idx: int = 0) -> torch.Tensor:
        if len(hidden_states) > most_tokens:
            radiance_hooks.fired(HOOK, site="full_head")
            return stock_logits(hidden_states, spec_step_idx)
        radiance_hooks.fired(HOOK, site="logits", **facts)
        return head.logits(hidden_states, dtype)

    def get_top_tokens(hidden_states: torch.Tensor, spec_step_idx: int = 0) -> torch.Tensor:
        if len(hidden_states) > most_tokens:
            return compute_logits(hidden_states, spec_step_idx).argmax(-1)
        radiance_hooks.fired(HOOK, site="top_tokens", **facts)
        return head.top_tokens(hidden_states)

    model.compute_logits, model.get_top_tokens = compute_logits, get_top_tokens
    speculator.radiance_head = head
    if _reads_only_the_argmax(speculator):
        speculator.use_local_argmax_reduction = True


def _unfit(model: Any, full: Any, speculative: Any) -> str | None:
    if getattr(speculative, "draft_lm_head_quantization", None):
        return "draft_lm_head_quantization gives the drafter vLLM's own copy of the head. Leave it out to use ours"
    if not isinstance(full, VocabParallelEmbedding):
        return f"the head is a {type(full).__name__}, which this hook does not know"
    if not isinstance(full.quant_method, UnquantizedEmbeddingMethod | UnquantizedLinearMethod):
        return f"the head is quantised ({type(full.quant_method).__name__}), so it has no exact rows to score"
    if full.weight.dtype not in (torch.bfloat16, torch.float16):
        return f"the head is {full.weight.dtype}, not bfloat16 or float16"
    if getattr(full, "bias", None) is not None:
        return "the head has a bias"
    if getattr(model, "draft_id_to_target_id", None) is not None:
        return "the drafter has a reduced vocabulary of its own"
    if model.logits_processor.scale != 1 or model.logits_processor.soft_cap is not None:
        return "the drafter scales or caps its logits"
    return coarse_pass.unsupported_reason(full.weight.device)


def _shard(full: Any, vocabulary: int) -> Shard:
    start = full.shard_indices.org_vocab_start_index
    count = max(min(full.shard_indices.org_vocab_end_index, vocabulary) - start, 0)
    if full.tp_size == 1:
        return Shard(full, start, count)
    collectives = distributed.tensor_model_parallel_all_reduce, distributed.tensor_model_parallel_all_gather
    return Shard(full, start, count, full.tp_rank, full.tp_size, *collectives)


def _reads_only_the_argmax(speculator: Any) -> bool:
    """Then no row of logits need be written. The estimator of adaptive verification does read them."""
    is_sampled = speculator.vllm_config.speculative_config.draft_sample_method == "probabilistic"
    return not is_sampled and getattr(speculator, "acceptance_estimator", None) is None
