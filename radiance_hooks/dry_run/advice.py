"""What the user could change. Each change gets a dry run of its own, and is advised only if it works there."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from radiance_hooks.dry_run.runs import Prediction, Runs
from radiance_hooks.engine.overview import SUPPORTING

_MTP = ("--speculative-config", '{"method": "mtp", "num_speculative_tokens": 3}')
_REPLACES: dict[str | None, str] = {"packed_bf16": "bf16_gemm"}  # both would run the output head
_TEXT_ONLY = "--language-model-only"
# For each setting of tuned stock: the hook that replaces it, and what the setting gains without that hook.
_STOCKS_OWN = {
    "max_prefill_cudagraph_capture_tokens": (
        "prefill_graphs",
        "prompts of up to that length get CUDA graphs, for some memory",
    ),
    "draft_lm_head_quantization": ("draft_head", "the drafter reads half as much of its output head"),
    "linear_backend": ("w4a16", "Humming decodes INT4 faster than vLLM's default kernel"),
}


class _Change(NamedTuple):
    flag: str
    arguments: Sequence[str] = ()
    variables: Mapping[str, str] = {}
    hook: str | None = None  # the one that the change is for, if it is for one
    caveat: str = ""
    gain: str = ""  # what it brings, if that is not more hooks


def predict(runs: Runs, model: str, arguments: Sequence[str], advises: bool) -> Prediction:
    """The prediction for the server as it is given, and the advice."""
    present = runs.predict(model, arguments, {})
    if present.get("fails_with_images"):
        text_only = runs.predict(model, (*arguments, _TEXT_ONLY), {})
        if "error" not in text_only:
            note = f"This is the server with {_TEXT_ONLY}, because with images {present['error']}"
            present, arguments = text_only | {"warning": note}, (*arguments, _TEXT_ONLY)
    if "error" in present:
        return present
    advice = []
    for change in _changes(present) if advises else ():
        trial = runs.predict(model, (*arguments, *change.arguments), change.variables)
        if why := _why_advised(change, present, trial):
            advice.append({"flag": change.flag, "why": why})
    del present["choices"]
    return present | {"advice": advice}


def _changes(present: Prediction) -> Iterator[_Change]:
    choices = present["choices"]
    if choices.is_eager:
        yield _Change("Leave out --enforce-eager", ("--no-enforce-eager",))
    if choices.has_unused_drafter:
        caveat = "The checkpoint must hold the layer for multi-token prediction that its config names"
        yield _Change(shlex.join(_MTP), _MTP, hook="draft_head", caveat=caveat)
    for flag, gain in choices.flags.items():
        yield _Change(flag, (flag,), gain=gain)
    for setting, (hook, gain) in _STOCKS_OWN.items():
        if setting in choices.tuned and hook not in _layers(present):
            yield _Change(choices.tuned[setting], (choices.tuned[setting],), gain=gain)
    if choices.takes_images:
        gain = "if no request has images, it leaves the vision tower's memory to the KV cache"
        yield _Change(_TEXT_ONLY, (_TEXT_ONLY,), gain=gain)
    for hook, variable in choices.switches.items():
        if _may_gain(present, hook):
            yield _Change(f"{variable}=1", variables={variable: "1"}, hook=hook)


def _may_gain(found: Prediction, hook: str) -> bool:
    """Whether the hook is off by default only for reasons that leave room for a gain."""
    doubts = found["choices"].doubts.get(hook)
    return bool(doubts) and all(doubts.values())


def _why_advised(change: _Change, present: Prediction, trial: Prediction) -> str | None:
    if "error" in trial or _failures(trial) - _failures(present):
        return None
    before, after = _layers(present), _layers(trial)
    started = [hook for hook in after if hook not in before]
    extended = [hook for hook in after if after[hook] > before.get(hook, after[hook])]
    stopped = before.keys() - after.keys() - {_REPLACES.get(change.hook)}
    if stopped or (change.hook and change.hook not in started + extended):
        return None
    if change.gain:
        return change.gain
    caveat = change.caveat
    if change.hook and change.variables:
        # A hook reports only its first reason to stay off. The trial forces it on, and so shows the others.
        if not _may_gain(trial, change.hook):
            return None
        caveat = f"That is not the default, because {', and '.join(trial['choices'].doubts[change.hook])}"
    effects = [f"switches {', '.join(started)} on"] * bool(started)
    effects += [f"extends {', '.join(extended)} to more layers"] * bool(extended)
    return ". ".join(filter(None, (f"it {', and '.join(effects)}", caveat))) if effects else None


def _layers(found: Prediction) -> dict[str, int]:
    firing = (hook for hook in found["hooks"] if hook["fires"] and hook["name"] not in SUPPORTING)
    return {hook["name"]: hook["layers"] or 0 for hook in firing}


def _failures(found: Prediction) -> set[Any]:
    return {(hook["name"], failure) for hook in found["hooks"] for failure in hook["failures"]}
