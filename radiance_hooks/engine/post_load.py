"""Runs every hook's post-load steps on a loaded model, phase by phase."""

import collections
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from radiance_hooks.engine import phases, references
from radiance_hooks.engine.applier import Engine
from radiance_hooks.engine.errors import HookError, KernelError, Unconcerned, describe, locate
from radiance_hooks.engine.ledger import Ledger
from radiance_hooks.engine.schema import Hook, Step
from radiance_hooks.engine.snapshot import snapshot


@dataclass(frozen=True)
class LoadContext:
    """What a step is told beside its layer. `name` is the layer's path in `model`."""

    name: str
    model: Any
    vllm_config: Any
    model_config: Any
    is_draft: bool


def run(engine: Engine, model: Any, vllm_config: Any, model_config: Any, is_draft: bool) -> None:
    def context(name: str) -> LoadContext:
        return LoadContext(name, model, vllm_config, model_config, is_draft)

    which = "draft" if is_draft else "target"
    turns = phases.schedule(engine.config.hooks)
    last_turn = {name: turn for turn, (name, _) in enumerate(turns)}
    failures: dict[str, list[str]] = {}  # of each hook that has had a turn
    for turn, (name, steps) in enumerate(turns):
        ledger = engine.ledgers[name]
        if ledger.off is not None:
            continue
        try:
            if not engine.holds(ledger.hook.when):
                engine.stand_down(name, f"{ledger.hook.when} is false")
                continue
            if name not in failures:
                _resolve_later_steps(engine, ledger.hook, steps, model)
            work = [_prepare(engine, ledger.hook, step, model, which) for step in steps]
        except HookError:
            raise
        except Exception as error:
            engine.fail(name, error, "post_load")
            continue
        failed = failures.setdefault(name, [])
        for job in work:  # nothing has changed until all steps have resolved
            if isinstance(job, str):
                ledger.skipped(job, partly=True, model=which)
            elif failure := _run_step(engine, ledger, *job, context, which):
                failed.append(failure)
        if turn != last_turn[name]:
            continue
        if failed and not ledger.in_use:  # nothing of it is in the model, so it can go
            ledger.failed = True
            engine.stand_down(name, failed[0])
        elif not ledger.layers_changed:
            ledger.nothing_applied()


Job = tuple[Step, Callable[[Any, LoadContext], str | None], list[str]]


def _resolve_later_steps(engine: Engine, hook: Hook, first: list[Step], model: Any) -> None:
    """A step that cannot be imported must fail its hook while the hook can still be taken back."""
    for step in hook.post_load:
        if step not in first and not engine.why_left_out(hook, step) and _layer_names(model, step.layer):
            references.resolve(step.step)


def _prepare(engine: Engine, hook: Hook, step: Step, model: Any, which: str) -> Job | str:
    """The step with its function and the names of its layers, or why it has none."""
    if reason := engine.why_left_out(hook, step):
        return reason
    if names := _layer_names(model, step.layer):
        return step, references.resolve(step.step), names
    called = step.called or str(step.layer).partition(":")[2]
    return Unconcerned(f"the {'drafter' if which == 'draft' else 'model'} has no {called}")


def _layer_names(model: Any, layer: str | None) -> list[str]:
    if layer is None:
        return [""]
    module = layer.partition(":")[0]
    # A class of ours, such as `DecoderLayer`, matches vLLM's layers even before it is imported.
    is_ours = module.startswith("radiance_hooks.")
    if not is_ours and module not in sys.modules and references.find_spec(module) is not None:
        return []  # never imported, so nothing is an instance
    kind = references.resolve(layer)
    return [name for name, child in model.named_modules() if isinstance(child, kind)]


def _run_step(
    engine: Engine,
    ledger: Ledger,
    step: Step,
    function: Callable[[Any, LoadContext], str | None],
    names: list[str],
    context: Callable[[str], LoadContext],
    which: str,
) -> str | None:
    """Returns why a layer failed, if one did."""
    tally: dict[tuple[str, str | None], list[str]] = collections.defaultdict(list)
    places: dict[str, dict[str, Any]] = {}
    for name in names:
        layer = context(name).model.get_submodule(name)
        restore = snapshot(layer)
        try:
            answer = function(layer, context(name))
            tally[("skipped", answer) if isinstance(answer, str) else ("changed", None)].append(name)
        except Exception as error:
            restore()
            places[name] = locate(error)
            unusable = isinstance(error, KernelError)
            required = unusable and ledger.hook.name in engine.config.require
            if required or engine.config.strict or isinstance(error, HookError):
                ledger.failure(describe(error), target=step.step, model=which, layer=name, **places[name])
                raise HookError(
                    f"the hook {ledger.hook.name} failed at {name!r}: {describe(error)}"
                ) from error
            tally["unusable" if unusable else "failed", describe(error)].append(name)
    failure = None
    for (outcome, reason), layers in tally.items():
        fields: dict[str, Any] = {"model": which, "layers": len(layers)}
        if outcome == "changed":
            ledger.changed(step.step, which, layers)
        elif outcome == "skipped":
            ledger.skipped(reason or "", partly=True, target=step.step, **fields)
        elif outcome == "unusable":
            ledger.left_to_stock(str(reason), target=step.step, layer=layers[0], **fields)
        else:
            failure = str(reason)
            ledger.failure(failure, target=step.step, layer=layers[0], **fields, **places[layers[0]])
    return failure
