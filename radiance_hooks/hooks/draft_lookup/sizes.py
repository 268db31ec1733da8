"""Whether the lookup runs, how many drafts the drafter makes, and how many the target can verify."""

import copy
from typing import Any, NamedTuple

import radiance_hooks
from radiance_hooks import HookError
from radiance_hooks.binding import names
from radiance_hooks.hooks.draft_lookup import HOOK, budget
from radiance_hooks.toolkit.auto import unless_forced, why_off_on_this_card

_KEY = "radiance_draft_lookup"  # in `additional_config`, which reaches every process
_MOST, _MOST_IN_STOCKS_REPLAY = 15, 7
_DRAFTERS_OWN = "moe_backend", "attention_backend", "kv_cache_dtype", "draft_load_config"
_MODEL_TYPES = "qwen3", "llama"  # the drafters of others may size their attention by the number of drafts


class Sizes(NamedTuple):
    drafted: int
    verified: int


def why_off(vllm_config: Any) -> str | None:
    """The same in every process, because `decide` has put it into the config."""
    found = _decision(vllm_config)
    if found is None:
        return _why_unsupported(vllm_config.speculative_config) or "it needs a dict as additional_config"
    return found if isinstance(found, str) else None


def decide(arguments: Any, speculative: Any) -> None:
    """May raise the number of drafts in the config, from which vLLM sizes the target, its cache and its graphs."""
    options = radiance_hooks.options(HOOK)
    if not 0 <= options["most_drafts"] <= _MOST or options["most_requests"] < 1:
        raise HookError(f"{HOOK} takes most_drafts from 0 to {_MOST}, and most_requests from 1 on")
    if _why_unsupported(speculative) or not isinstance(arguments.additional_config, dict):
        return
    drafted = speculative.num_speculative_tokens
    reason = (
        why_off_on_this_card(HOOK)
        or _why_untried(speculative)
        or _why_too_costly(arguments, speculative, drafted)
    )
    if not reason:
        speculative.num_speculative_tokens = _verified(arguments, speculative, options["most_drafts"])
    decision = reason or [drafted, speculative.num_speculative_tokens]
    arguments.additional_config = {**arguments.additional_config, _KEY: decision}


def of(vllm_config: Any) -> Sizes:
    found, drafts = _decision(vllm_config), vllm_config.num_speculative_tokens
    return Sizes(*found) if isinstance(found, list) else Sizes(drafts, drafts)


def for_drafter(vllm_config: Any) -> Any:
    """The config with the number of drafts that the user gave."""
    sizes = of(vllm_config)
    if sizes.drafted == sizes.verified:
        return vllm_config
    config = copy.copy(vllm_config)
    config.speculative_config = copy.copy(config.speculative_config)
    config.speculative_config.num_speculative_tokens = sizes.drafted
    return config


def _decision(vllm_config: Any) -> list[int] | str | None:
    further = vllm_config.additional_config
    return further.get(_KEY) if isinstance(further, dict) and vllm_config.speculative_config else None


def _why_unsupported(speculative: Any) -> str | None:
    if speculative is None:
        return "the server has no drafter"
    if speculative.method not in ("mtp", "dflash", "eagle", "eagle3", "draft_model"):
        return f"it does not support the drafting method {speculative.method}"
    if speculative.rejection_sample_method not in ("standard", "block"):
        return f"it does not support the rejection_sample_method {speculative.rejection_sample_method}"
    return None


def _why_untried(speculative: Any) -> str | None:
    kind = speculative.target_model_config.hf_text_config.model_type
    if not kind.startswith(_MODEL_TYPES):
        return unless_forced(HOOK, f"it has not been tried with the drafter of a {kind} model")
    if _has_stages_or_replicas(speculative) or speculative.enable_adaptive_verification:
        untried = "pipeline or data parallelism, or adaptive verification"
        return unless_forced(HOOK, f"it has not been tried with {untried}")
    return None


def _why_too_costly(arguments: Any, speculative: Any, verified: int) -> str | None:
    if not names.current_platform.is_cuda():
        return None  # the user has switched the hook on
    reason = budget.why_too_costly(arguments, speculative, verified)
    return reason and unless_forced(HOOK, reason, may_gain=True)


def _verified(arguments: Any, speculative: Any, asked: int) -> int:
    drafted, most = speculative.num_speculative_tokens, asked or _most_that_fit(arguments)
    if most <= drafted:
        return drafted
    reason = _why_not_wider(arguments, speculative, is_asked=bool(asked))
    if reason := reason or (None if asked else _why_too_costly(arguments, speculative, most)):
        radiance_hooks.skipped(HOOK, f"it verifies no more than {drafted} drafts: {reason}", partly=True)
        return drafted
    return most


def _most_that_fit(arguments: Any) -> int:
    """By default ReplaySSM gets no more than vLLM's kernel takes, because `gdn_decode` may yet decline a layer."""
    if not arguments.use_replayssm:
        return _MOST
    has_our_kernel = radiance_hooks.enabled("gdn_decode") and not why_off_on_this_card("gdn_decode")
    is_asked = has_our_kernel and radiance_hooks.enabled(HOOK) != "auto"
    return min(_MOST if is_asked else _MOST_IN_STOCKS_REPLAY, arguments.replayssm_buffer_len - 1)


def _has_stages_or_replicas(speculative: Any) -> bool:
    parallel = speculative.target_parallel_config
    return parallel.pipeline_parallel_size * parallel.data_parallel_size > 1


def _why_not_wider(arguments: Any, speculative: Any, is_asked: bool) -> str | None:
    model = speculative.target_model_config
    unsupported = {
        f"the drafting method {speculative.method}": speculative.method not in ("mtp", "dflash"),
        f"a {model.hf_text_config.model_type} model": not model.hf_text_config.model_type.startswith(
            _MODEL_TYPES
        ),
        # vLLM would build its config anew, and then miss the graph sizes of further passes.
        "a single draft from a drafter with settings of its own": speculative.num_speculative_tokens == 1
        and any(getattr(speculative, name) for name in _DRAFTERS_OWN),
        "probabilistic drafts": speculative.draft_sample_method == "probabilistic",
        "adaptive verification": speculative.enable_adaptive_verification,
        "draft counts by batch size": speculative.uses_dynamic_speculative_decoding(),
        "pipeline or data parallelism": _has_stages_or_replicas(speculative),
        "a KV connector": arguments.kv_transfer_config or arguments.kv_offloading_size,
    }
    if found := next(filter(unsupported.get, unsupported), None):
        return f"wider steps do not support {found}"
    if model.is_hybrid and not (arguments.use_replayssm or is_asked):
        return "each further draft would take a recurrent state's room in the cache. Add --use-replayssm"
    if not is_asked and (arguments.attention_backend or arguments.attention_config.backend):
        return unless_forced(HOOK, "an attention back end that is chosen by name may not take more")
    return None
