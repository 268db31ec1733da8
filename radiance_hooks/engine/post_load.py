"""Runs every hook's post-load steps on a loaded model, in the hooks' order."""

import collections
import copy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from radiance_hooks.engine import references, versions
from radiance_hooks.engine.applier import Engine, describe
from radiance_hooks.engine.errors import HookError
from radiance_hooks.engine.ledger import Ledger
from radiance_hooks.engine.schema import Step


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

    for ledger in engine.ledgers.values():
        hook = ledger.hook
        if ledger.off is not None or not hook.post_load:
            continue
        which = "draft" if is_draft else "target"
        try:
            if not engine.holds(hook.when):
                engine.stand_down(hook.name, f"{hook.when} is false")
                continue
            work = _prepare(engine, ledger, model, which)
        except HookError:
            raise
        except Exception as error:
            engine.fail(hook.name, error, "post_load")
            continue
        failures = [_run_step(engine, ledger, *job, context, which) for job in work]
        if any(failures) and not ledger.in_use:  # nothing of it is in the model, so it can go
            ledger.failed = True
            engine.stand_down(hook.name, next(filter(None, failures)))
        elif not ledger.layers_changed:
            ledger.nothing_applied()


Job = tuple[Step, Callable[[Any, LoadContext], str | None], list[str]]


def _prepare(engine: Engine, ledger: Ledger, model: Any, which: str) -> list[Job]:
    """Each step with its function and the names of its layers. Nothing changes until all have resolved."""
    work: list[Job] = []
    for step in ledger.hook.post_load:
        reason = versions.unmet(step.requires, engine.version_of)
        names = [] if reason else _layer_names(model, step.layer)
        if names:
            work.append((step, references.resolve(step.step), names))
        else:
            reason = reason or f"the model has no {str(step.layer).partition(':')[2]}"
            ledger.skipped(reason, partly=True, model=which)
    return work


def _layer_names(model: Any, layer: str | None) -> list[str]:
    if layer is None:
        return [""]
    module = layer.partition(":")[0]
    if module not in sys.modules and references.find_spec(module) is not None:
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
    for name in names:
        layer = context(name).model.get_submodule(name)
        restore = _snapshot(layer)
        try:
            answer = function(layer, context(name))
            tally[("skipped", answer) if isinstance(answer, str) else ("changed", None)].append(name)
        except Exception as error:
            restore()
            tally["failed", describe(error)].append(name)
            if engine.config.strict or isinstance(error, HookError):
                ledger.failure(describe(error), target=step.step, model=which, layer=name)
                raise HookError(
                    f"the hook {ledger.hook.name} failed at {name!r}: {describe(error)}"
                ) from error
    failure = None
    for (outcome, reason), layers in tally.items():
        fields: dict[str, Any] = {"model": which, "layers": len(layers)}
        if outcome == "changed":
            ledger.changed(step.step, which, layers)
        elif outcome == "skipped":
            ledger.skipped(str(reason), partly=True, target=step.step, **fields)
        else:
            failure = str(reason)
            ledger.failure(failure, target=step.step, layer=layers[0], **fields)
    return failure


def _snapshot(layer: Any) -> Callable[[], None]:
    """Returns a function that undoes assignments to the layer and its children. Tensors are not copied."""
    saved = [
        (module, {k: copy.copy(v) if type(v) in _CONTAINERS else v for k, v in vars(module).items()})
        for module in layer.modules()
    ]
    tensors = [(tensor, tensor.data) for tensor in (*layer.parameters(), *layer.buffers())]

    def restore() -> None:
        for module, attributes in saved:
            vars(module).clear()
            vars(module).update(attributes)
        for tensor, data in tensors:
            tensor.data = data

    return restore


_CONTAINERS = (dict, collections.OrderedDict, list, set)
