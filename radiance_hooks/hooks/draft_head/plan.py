"""The post-load step. It returns why the drafter stays stock, or notes on it which head it is to get."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import radiance_hooks
from radiance_hooks import HookError, LoadContext, binding
from radiance_hooks.binding import compat, names
from radiance_hooks.engine.errors import Unconcerned
from radiance_hooks.hooks.draft_head import HOOK
from radiance_hooks.toolkit.auto import why_off_on_this_card


class Wanted(NamedTuple):
    listed: list[int] | None
    coarse: tuple[int, int] | None  # bits and candidates
    states: int = 1  # that the head scores at once for a request
    top: int = 1  # tokens that the drafter takes from each. DFlash2 chooses among several.


def drafter(model: Any, context: LoadContext) -> str | None:
    speculative = context.vllm_config.speculative_config
    if speculative is None or speculative.method not in ("mtp", "dflash"):
        return "the server drafts with neither MTP nor DFlash"
    if not context.is_draft:
        return Unconcerned("the target keeps its own head")
    is_dflash = binding.is_exactly(model, *binding.group("dflash_drafters"))
    if is_dflash:
        if reason := compat.why_not_since_036(HOOK, "dflash_drafters") or compat.why_never_drafts(
            speculative
        ):
            return reason
    elif binding.is_a(model, *binding.group("qwen4_exp_drafter")):
        if reason := binding.why_unfit(HOOK, "qwen4_exp_drafter"):
            return reason
    elif not binding.is_a(model, *binding.group("drafters")):
        return f"{type(model).__name__} is not a drafter that this hook knows"
    if reason := why_off_on_this_card(HOOK):
        return reason
    options = radiance_hooks.options(HOOK)
    _check(options)
    listed = _listed(options, context.vllm_config.model_config)
    is_coarse = listed is None or options["coarse_list"]
    top = model.model.candidate_selector.top_k if hasattr(model, "compute_candidates") else 1
    if top > (found := min(options["candidates"] if is_coarse else top, len(listed or range(top)))):
        raise HookError(f"the drafter takes {top} tokens from the head, and the options leave it {found}")
    coarse = (options["bits"], options["candidates"]) if is_coarse else None
    model.radiance_wanted_head = Wanted(
        listed, coarse, speculative.num_speculative_tokens if is_dflash else 1, top
    )
    if options["fp8_linears"]:
        from radiance_hooks.hooks.draft_head import fp8_linears

        if reason := fp8_linears.convert(model, context):
            radiance_hooks.skipped(HOOK, reason, site=fp8_linears.SITE)
    return None


def _check(options: Mapping[str, Any]) -> None:
    for name, holds, expected in (
        ("bits", options["bits"] in (2, 4), "2 or 4"),
        ("candidates", 4 <= options["candidates"] <= 4096, "from 4 to 4096"),
        ("count", options["count"] >= 0, "0 or more"),
        ("warn_below", 0 <= options["warn_below"] <= 1, "from 0 to 1"),
        ("warn_window", options["warn_window"] >= 1, "1 or more"),
        ("check_every", options["check_every"] >= 0, "0 or more"),
        ("check_below", 0 <= options["check_below"] <= 1, "from 0 to 1"),
        ("check_window", options["check_window"] >= 1, "1 or more"),
    ):
        if not holds:
            raise HookError(f"the option {name} must be {expected}, not {options[name]}")


def _listed(options: Mapping[str, Any], model_config: Any) -> list[int] | None:
    """A bad list stops the start: whoever named one would not notice that the server runs without it."""
    if not options["vocab"] and not options["count"]:
        return None

    from radiance_hooks.formats.vocab import list_file
    from radiance_hooks.formats.vocab.errors import VocabError

    tokenizer, size = names.cached_tokenizer_from_config(model_config), model_config.get_vocab_size()
    try:
        chosen = list_file.load(options["vocab"], options["count"], size, tokenizer)
    except VocabError as error:
        raise HookError(str(error)) from None
    ends = (
        model_config.try_get_generation_config().get("eos_token_id"),
        model_config.hf_text_config.eos_token_id,
    )
    stops = {token for end in ends for token in (end if isinstance(end, list) else [end])}
    return sorted(chosen | {token for token in stops if token is not None and 0 <= token < size})
