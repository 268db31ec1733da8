"""Points a loaded drafter at a head of its own, or says why the head that it was given cannot be copied."""

import contextlib
import functools
import math
import zlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

import radiance_hooks
from radiance_hooks import KernelError, binding
from radiance_hooks.binding import names
from radiance_hooks.hooks.draft_head import HOOK
from radiance_hooks.hooks.draft_head.plan import Wanted
from radiance_hooks.hooks.draft_head.quantised import QuantisedHead
from radiance_hooks.hooks.draft_head.self_check import SelfCheck
from radiance_hooks.hooks.draft_head.upkeep import Upkeep
from radiance_hooks.toolkit import ranks
from radiance_hooks.toolkit.auto import unless_forced
from radiance_hooks.toolkit.idle import give_up, leave_to_stock, stand_idle

if TYPE_CHECKING:  # at run time the kernels are imported where a failure can leave the drafter stock
    from radiance_hooks.hooks.draft_head.head import DraftHead, Shard

# Stock's time hardly grows with the batch, and is still more than four times ours for 32 tokens.
MOST_TOKENS = 128
_FAILED = "failed their check at load"
_PLACE = {"model": "draft", "layer": "lm_head"}


def swap_head(speculator: Any, wanted: Wanted) -> None:
    """Runs at load, where no rank may wait for another. With several ranks, `agree_on_head` finishes the swap."""
    model, config = speculator.model, speculator.vllm_config
    full = getattr(model.lm_head, "base_layer", model.lm_head)  # the drafter never uses a LoRA adapter
    if reason := _unfit(model, full, config):
        stand_idle(HOOK, reason, layers=1)
        return
    try:
        with _as_kernel_error("do not import"):
            from radiance_hooks.hooks.draft_head.head import Coarse, DraftHead
            from radiance_kernels import unsupported_reason
        if reason := unsupported_reason(_device_of(full), fp8=False):
            stand_idle(HOOK, reason, layers=1)
            return
        vocabulary, coarse = _processor_of(model).org_vocab_size, wanted.coarse and Coarse(*wanted.coarse)
        with _as_kernel_error(_FAILED):
            shard = _shard(full, vocabulary, config.model_config.dtype)
            head = DraftHead(shard, vocabulary, wanted.listed, coarse, filled=False)
            if not head.exchanges_rows:
                _fill_and_check(head, speculator)
    except KernelError as error:
        give_up(HOOK, error, **_PLACE)
        return
    speculator.radiance_offered_head = head
    if names.get_tp_group().world_size == 1:
        agree_on_head(speculator)


def agree_on_head(speculator: Any) -> None:
    """All ranks call this, whether they have a head or not. Ranks with different heads would deadlock."""
    head, speculator.radiance_offered_head = getattr(speculator, "radiance_offered_head", None), None
    is_agreed = ranks.all_equal(-1 if head is None else zlib.crc32(repr(head.listed).encode()))
    if head is None:
        return
    if not is_agreed:
        leave_to_stock(HOOK, "on another rank it has no draft head, or another vocabulary list", **_PLACE)
        return
    try:
        if head.exchanges_rows:
            with _as_kernel_error(_FAILED), ranks.together():
                _fill_and_check(head, speculator)
    except KernelError as error:
        give_up(HOOK, error, **_PLACE)
    else:
        _install(speculator, head)


def _fill_and_check(head: "DraftHead", speculator: Any) -> None:
    from radiance_hooks.hooks.draft_head import load_check

    config, wanted = speculator.vllm_config, speculator.model.radiance_wanted_head
    most_tokens = config.scheduler_config.max_num_seqs * wanted.states
    head.refresh()
    head.warm_up(most_tokens)
    load_check.check_kernels(head, most_tokens, config.model_config.head_dtype, wanted.top)


@contextlib.contextmanager
def _as_kernel_error(problem: str) -> Iterator[None]:
    try:
        yield
        return
    except Exception as error:
        # Only its text is kept: its traceback holds the head, whose memory vLLM is about to measure.
        is_ours = isinstance(error, KernelError | ranks.OtherRankFailed)
        failure = str(error) if is_ours else f"{type(error).__name__}: {error}"
    raise KernelError(f"the draft head's kernels {problem}: {failure}")


def _install(speculator: Any, head: "DraftHead") -> None:
    model, config = speculator.model, speculator.vllm_config
    dtype, top = config.model_config.head_dtype, model.radiance_wanted_head.top
    facts = {"mode": head.mode, "rows": head.row_count, "bytes": head.nbytes}
    stock_logits, most_tokens = model.compute_logits, MOST_TOKENS if head.mode == "coarse" else math.inf

    def either(
        site: str, ours: Callable[[torch.Tensor], Any], stock: Callable[..., Any]
    ) -> Callable[..., Any]:
        def call(hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if len(hidden_states) > most_tokens:
                radiance_hooks.fired(HOOK, site="full_head")
                return stock(hidden_states, *args, **kwargs)
            radiance_hooks.fired(HOOK, site=site, **facts)
            return ours(hidden_states)

        return call

    model.compute_logits = either("logits", lambda states: head.logits(states, dtype), stock_logits)
    model.get_top_tokens = either(
        "top_tokens", head.top_tokens, lambda *args, **kwargs: stock_logits(*args, **kwargs).argmax(-1)
    )
    if hasattr(model, "compute_candidates"):
        model.compute_candidates = either(
            "candidates", lambda states: head.top(states, top)[::-1], model.compute_candidates
        )
    speculator.radiance_head, speculator.radiance_upkeep = head, Upkeep(head, model.lm_head)
    if _reads_only_the_argmax(speculator):
        speculator.use_local_argmax_reduction = True
    options = radiance_hooks.options(HOOK)
    if head.coarse is not None and options["check_every"]:
        speculator.radiance_check = SelfCheck(
            head, options["check_every"], options["check_below"], options["check_window"], top
        )


def _processor_of(model: Any) -> Any:
    """The drafter's logits processor. DFlash2 uses only a second one, which it has for its candidates."""
    return getattr(model, "candidate_logits_processor", model.logits_processor)


def _device_of(full: Any) -> torch.device:
    return next(full.parameters()).device  # a quantised head may have no `weight`


def _is_quantised(full: Any) -> bool:
    return not binding.is_a(full.quant_method, *binding.group("plain_linears"))


def _unfit(model: Any, full: Any, config: Any) -> str | None:
    if getattr(config.speculative_config, "draft_lm_head_quantization", None):
        return "draft_lm_head_quantization gives the drafter vLLM's own copy of the head. Leave it out to use ours"
    if not isinstance(full, names.VocabParallelEmbedding):
        return f"the head is a {type(full).__name__}, which this hook does not know"
    dtype = config.model_config.dtype if _is_quantised(full) else full.weight.dtype
    if dtype not in (torch.bfloat16, torch.float16):
        return f"the head is {dtype}, not bfloat16 or float16"
    if getattr(full, "bias", None) is not None:
        return "the head has a bias"
    if getattr(model, "draft_id_to_target_id", None) is not None:
        return "the drafter has a reduced vocabulary of its own"
    if _processor_of(model).scale != 1 or _processor_of(model).soft_cap is not None:
        return "the drafter scales or caps its logits"
    if _is_quantised(full):
        return unless_forced(
            HOOK,
            "the head is quantised. Its rows then need a copy, and the gain is not measured",
            may_gain=True,
        )
    return None


def _shard(full: Any, vocabulary: int, dtype: torch.dtype) -> "Shard":
    from radiance_hooks.hooks.draft_head.head import Shard

    start = full.shard_indices.org_vocab_start_index
    count = max(min(full.shard_indices.org_vocab_end_index, vocabulary) - start, 0)
    source = full
    if _is_quantised(full):
        shape = full.num_embeddings_per_partition, full.embedding_dim
        source = QuantisedHead(
            functools.partial(full.quant_method.apply, full), shape, dtype, _device_of(full)
        )
    if full.tp_size == 1:
        return Shard(source, start, count)
    collectives = ranks.all_reduce, names.tensor_model_parallel_all_gather
    return Shard(source, start, count, full.tp_rank, full.tp_size, *collectives)


def _reads_only_the_argmax(speculator: Any) -> bool:
    """If so, no row of logits need be written. Adaptive verification's estimator does read the logits."""
    is_sampled = speculator.vllm_config.speculative_config.draft_sample_method == "probabilistic"
    return not is_sampled and getattr(speculator, "acceptance_estimator", None) is None
