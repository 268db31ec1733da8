"""What the hooks have decided in a dry run, and what the user has left open."""

import collections
from typing import Any, NamedTuple

from vllm.model_executor.layers.linear import LinearBase

from radiance_hooks.dry_run.engine import raced
from radiance_hooks.engine.applier import Engine
from radiance_hooks.engine.ledger import Ledger
from radiance_hooks.engine.schema import Hook
from radiance_hooks.linears import describe
from radiance_hooks.toolkit import advice, auto, weight_stream


class Choices(NamedTuple):
    is_eager: bool
    has_unused_drafter: bool
    switches: dict[str, str]  # the variable of each hook that is "auto"
    doubts: dict[str, dict[str, bool]]  # as in toolkit/auto.py
    flags: dict[str, str]  # as in toolkit/advice.py


def of(engine: Engine, worker: Any) -> dict[str, Any]:
    config = worker.vllm_config
    text = config.model_config.hf_text_config
    return {
        "vllm": engine.version_of("vllm"),
        "architecture": config.model_config.architecture,
        "weights": _main_format(worker.get_model()),
        "has_experts": bool(config.model_config.is_moe),
        "size": getattr(text, "num_hidden_layers", 1) * config.model_config.get_hidden_size() ** 2,
        "hooks": [_of_hook(ledger) for ledger in engine.ledgers.values()],
        "choices": _choices(engine, config),
    }


def _of_hook(ledger: Ledger) -> dict[str, Any]:
    """A hook that has set layers up fires when they first run."""
    status = ledger.status()
    fires = status.state == "fired" or (status.state == "applied" and ledger.layers_changed > 0)
    reason = None if fires else status.reason or "it may fire once the model runs, which `check` cannot see"
    if status.state == "skipped" and ledger.off is None and _reads_weights(ledger.hook):
        reason = "it acts on what the weight files hold, and `check` reads none"
    # A step for the whole model has changed the one layer without a name.
    layers = sum(len([name for name in names if name]) for names in ledger.layers.values())
    return {
        "name": status.name,
        "fires": fires,
        "reason": reason and auto.without_offers(reason),
        "layers": layers if fires and layers else None,
        "left_out": list(map(auto.without_offers, ledger.partial_reasons)) if fires else [],
        "failures": ledger.failures,
        "races": fires and status.name in raced,
    }


def _reads_weights(hook: Hook) -> bool:
    return any(reference.startswith(f"{weight_stream.__name__}:") for reference in hook.code)


def _main_format(model: Any) -> str | None:
    """The format that most of the linears' weights are in."""
    weights = collections.Counter[str]()
    for layer in model.modules():
        if isinstance(layer, LinearBase):
            weights[type(describe(layer)).__name__] += layer.input_size * layer.output_size
    return weights.most_common(1)[0][0] if weights else None


def _choices(engine: Engine, config: Any) -> Choices:
    text = config.model_config.hf_text_config
    has_drafter = getattr(text, "mtp_num_hidden_layers", 0) or getattr(text, "num_nextn_predict_layers", 0)
    return Choices(
        is_eager=config.model_config.enforce_eager,
        has_unused_drafter=bool(has_drafter) and config.speculative_config is None,
        switches={
            name: hook.variable for name, hook in engine.config.hooks.items() if hook.enabled == "auto"
        },
        doubts=auto.doubts,
        flags=advice.flags,
    )
