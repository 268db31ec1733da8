"""The two numbers of drafts: those that the drafter makes, and those that the target can verify."""

import copy
from typing import Any, NamedTuple

import radiance_hooks
from radiance_hooks import HookError
from radiance_hooks.hooks.draft_lookup import HOOK
from radiance_hooks.toolkit.auto import why_off_on_this_card

_KEY = "radiance_draft_lookup"  # in `additional_config`, which reaches every process
_MOST, _MOST_IN_STOCKS_REPLAY = 15, 7
_DRAFTERS_OWN = "moe_backend", "attention_backend", "kv_cache_dtype", "draft_load_config"
_MODEL_TYPES = "qwen3", "llama"  # the drafters of others may size their attention by the number of drafts


class Sizes(NamedTuple):
    drafted: int
    verified: int


def why_not(speculative: Any) -> str | None:
    if speculative is None:
        return "the server has no drafter"
    if speculative.method not in ("mtp", "dflash", "eagle", "eagle3", "draft_model"):
        return f"it does not support the drafting method {speculative.method}"
    if speculative.rejection_sample_method not in ("standard", "block"):
        return f"it does not support the rejection_sample_method {speculative.rejection_sample_method}"
    return None


def widen(arguments: Any, speculative: Any) -> None:
    """Raises the number of drafts in the config from which vLLM sizes the target, its cache and its graphs."""
    options = radiance_hooks.options(HOOK)
    if not 0 <= options["most_drafts"] <= _MOST or options["most_requests"] < 1:
        raise HookError(f"{HOOK} takes most_drafts from 0 to {_MOST}, and most_requests from 1 on")
    if why_not(speculative):
        return
    drafted, most = speculative.num_speculative_tokens, options["most_drafts"] or _most_that_fit(arguments)
    if most <= drafted:
        return
    if reason := _why_not_wider(arguments, speculative, is_asked=bool(options["most_drafts"])):
        radiance_hooks.skipped(HOOK, f"it verifies no more than {drafted} drafts: {reason}", partly=True)
        return
    arguments.additional_config = {**arguments.additional_config, _KEY: [drafted, most]}
    speculative.num_speculative_tokens = most


def of(vllm_config: Any) -> Sizes:
    further, drafts = vllm_config.additional_config, vllm_config.num_speculative_tokens
    return Sizes(*further[_KEY]) if isinstance(further, dict) and _KEY in further else Sizes(drafts, drafts)


def for_drafter(vllm_config: Any) -> Any:
    """The config with the number of drafts that the user gave."""
    sizes = of(vllm_config)
    if sizes.drafted == sizes.verified:
        return vllm_config
    config = copy.copy(vllm_config)
    config.speculative_config = copy.copy(config.speculative_config)
    config.speculative_config.num_speculative_tokens = sizes.drafted
    return config


def _most_that_fit(arguments: Any) -> int:
    if not arguments.use_replayssm:
        return _MOST
    has_our_kernel = radiance_hooks.enabled("gdn_decode") and not why_off_on_this_card("gdn_decode")
    return min(_MOST if has_our_kernel else _MOST_IN_STOCKS_REPLAY, arguments.replayssm_buffer_len - 1)


def _why_not_wider(arguments: Any, speculative: Any, is_asked: bool) -> str | None:
    model, parallel = speculative.target_model_config, speculative.target_parallel_config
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
        "pipeline or data parallelism": parallel.pipeline_parallel_size * parallel.data_parallel_size > 1,
        "a KV connector": arguments.kv_transfer_config is not None,
    }
    if found := next(filter(unsupported.get, unsupported), None):
        return f"wider steps do not support {found}"
    if model.is_hybrid and not (arguments.use_replayssm or is_asked):
        return "each further draft would take a recurrent state's room in the cache. Add --use-replayssm"
    return None
