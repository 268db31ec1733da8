"""`hook.summary`: what has become of each hook, with a warning where it should have fired in this process."""

import sys

from radiance_hooks.engine import config
from radiance_hooks.engine.applier import Engine
from radiance_hooks.engine.overview import Outcome
from radiance_hooks.engine.schema import Hook


def write(engine: Engine, moment: str, *processes: str) -> None:
    """For the hooks whose `process` is one of `processes`."""
    for name, ledger in engine.ledgers.items():
        if ledger.hook.process not in processes:
            continue
        status, expected = ledger.status(), is_expected_here(engine, ledger.hook)
        level, reason = "info", status.reason
        if status.state == "failed":
            level = "warning"
        elif "vllm" not in sys.modules and ledger.hook.defined_in == str(config.BUNDLED):
            continue
        elif status.state in ("applied", "waiting") and expected:
            may_yet_fire = moment == "ready" and status.state == "applied"
            level, reason = "info" if may_yet_fire else "warning", _why_unused(engine, name, moment)
        elif status.state != "fired" and not expected:
            level = "debug"
        fields = {
            "state": status.state,
            "reason": reason,
            "calls": status.calls,
            "patches": len(status.targets),
        }
        if ledger.hook.process != "worker":
            fields |= {"process": ledger.hook.process, "expected": expected}
        engine.log.emit(level, "hook.summary", hook=name, at=moment, **fields)


def outcomes(engine: Engine) -> dict[str, Outcome]:
    """This process's part of the verdict."""
    found = {}
    for name, ledger in engine.ledgers.items():
        status = ledger.status()
        reason = status.reason
        if status.state in ("applied", "waiting") and is_expected_here(engine, ledger.hook):
            reason = _why_unused(engine, name, "ready")
        elif status.state in ("applied", "waiting") and ledger.hook.process == "api":
            reason = "it is meant for the API process, which is set up after the engine"
        found[name] = Outcome(status.state, reason, tuple(ledger.failures))
    return found


def is_expected_here(engine: Engine, hook: Hook) -> bool:
    """Each of vLLM's processes imports code that only another one runs."""
    if "vllm" not in sys.modules:
        return True
    return "rank" in engine.log.identity if hook.process == "worker" else hook.process in engine.roles


def _why_unused(engine: Engine, name: str, moment: str) -> str:
    if engine.ledgers[name].targets:
        return "applied, and it has not fired yet" if moment == "ready" else "applied, but it never fired"
    modules = list(dict.fromkeys(patch.module for patch in engine.waiting[name]))
    if unseen := [module for module in modules if module in sys.modules]:
        return f"loaded without an import, and so not patched: {', '.join(unseen)}"
    return f"never imported: {', '.join(modules) or 'a model'}"
