"""What the hooks have decided in a dry run, and what the user has left open."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from radiance_hooks import serve_arguments, tuning
from radiance_hooks.binding import compat
from radiance_hooks.dry_run import server
from radiance_hooks.dry_run.engine import raced
from radiance_hooks.engine.applier import Engine
from radiance_hooks.engine.ledger import Ledger
from radiance_hooks.engine.schema import Hook
from radiance_hooks.toolkit import advice, auto, weight_stream


class Choices(NamedTuple):
    is_eager: bool
    has_unused_drafter: bool
    takes_images: bool
    tuned: dict[str, str]  # the flags of tuned stock, by the name of their setting
    switches: dict[str, str]  # the variable of each hook that is "auto"
    doubts: dict[str, dict[str, bool]]  # as in toolkit/auto.py
    flags: dict[str, str]  # as in toolkit/advice.py


def of(engine: Engine, worker: Any, arguments: Sequence[str]) -> dict[str, Any]:
    config = worker.vllm_config
    return {
        "vllm": engine.version_of("vllm"),
        "architecture": config.model_config.architecture,
        "server": server.of(worker.get_model(), config),
        "hooks": [_of_hook(ledger) for ledger in engine.ledgers.values()],
        "choices": _choices(engine, config, arguments),
    }


def _of_hook(ledger: Ledger) -> dict[str, Any]:
    """A hook that has set layers up fires when they first run."""
    status = ledger.status()
    fires = status.state == "fired" or (status.state == "applied" and ledger.layers_changed > 0)
    reason = None if fires else status.reason or "it may fire once the model runs, which `check` cannot see"
    if status.state == "skipped" and ledger.off is None and _reads_weights(ledger.hook):
        reason = "it acts on what the weight files hold, and `check` reads none"
    # A step for the whole model is recorded as a layer with an empty name, which does not count.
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


def _choices(engine: Engine, config: Any, arguments: Sequence[str]) -> Choices:
    text = config.model_config.hf_text_config
    has_drafter = getattr(text, "mtp_num_hidden_layers", 0) or getattr(text, "num_nextn_predict_layers", 0)
    given, drafts = (
        serve_arguments.parse(config.model_config.model, arguments),
        compat.verified_drafts(config),
    )
    tuned = tuning.tuned_flags(given, config.model_config, drafts, tuning.LOAD_TOKENS, arguments)
    return Choices(
        is_eager=config.model_config.enforce_eager,
        has_unused_drafter=bool(has_drafter) and config.speculative_config is None,
        takes_images=server.takes_images(config),
        tuned={path[-1]: tuning.spelled({path: value})[0] for path, value in tuned.items()},
        switches={
            name: hook.variable for name, hook in engine.config.hooks.items() if hook.enabled == "auto"
        },
        doubts=auto.doubts,
        flags=advice.flags,
    )
