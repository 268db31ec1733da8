"""The driver's checks. It asks each worker, since a collective among workers would hang on one without hooks."""

import json
import os
from collections.abc import Callable
from typing import Any

from radiance_hooks.engine import board, config, identity, runtime, summary, verdict
from radiance_hooks.engine.applier import Engine
from radiance_hooks.engine.errors import HookError
from radiance_hooks.hooks.lifecycle.ready import announce
from radiance_hooks.race import results as races
from radiance_hooks.toolkit import advice
from radiance_hooks.toolkit.wrapping import Args, Kwargs, Wrapped

Answer = dict[str, Any]
ANSWERS = "radiance_answers"  # the name under which hooks.toml adds `answers` to vLLM's EngineCore
_when_ready: list[Answer] = []


def check_workers(wrapped: Wrapped, core: Any, args: Args, kwargs: Kwargs) -> Any:
    """Wraps the stage that profiles, compiles and warms up the model."""
    if runtime.engine is not None:
        runtime.engine.roles.add("engine")
    ours = describe(ready=False)
    _check_agreement(ours, core.model_executor.collective_rpc(_question(ready=False)))
    result = wrapped(*args, **kwargs)
    workers = core.model_executor.collective_rpc(_question(ready=True))
    _when_ready[:] = [w | {"is_worker": True, "is_driver": w["process"] == ours["process"]} for w in workers]
    if not any(worker["is_driver"] for worker in _when_ready):
        _when_ready.append(
            describe(ready=True) | {"name": "the driver", "is_worker": False, "is_driver": True}
        )
    _enforce_in("worker")
    return result


def check_engine(wrapped: Wrapped, core: Any, args: Args, kwargs: Kwargs) -> Any:
    """Wraps `EngineCore.__init__`, which builds the scheduler only after the warm-up."""
    result = wrapped(*args, **kwargs)
    if runtime.engine is not None:
        runtime.engine.catch_up()
        summary.write(runtime.engine, "ready", "engine", "any")
        _when_ready[:] = [p | describe(ready=False) if p["is_driver"] else p for p in _when_ready]
        _enforce_in("engine")
        for answer in _when_ready:
            answer["replica"] = _when_ready[0].get("origin", {}).get("dp_rank")
        announce(runtime.engine, _when_ready)
        follow_late_hooks(runtime.engine)
    return result


def follow_late_hooks(engine: Engine) -> None:
    """The verdict cannot name a hook that first fires on real traffic, so the console shows when it does."""
    engine.log.console.follow(name for name, ledger in engine.ledgers.items() if not ledger.calls)


def answers(core: Any) -> str:
    """What the driver and its workers said at the end of warm-up. The API process asks for it.

    It is JSON, because a reason may quote a path that is not UTF-8, and vLLM's encoder would stop the engine on that.
    """
    return json.dumps(_when_ready)


def sightings(hook: str, processes: list[Answer]) -> list[verdict.Sighting]:
    return [
        verdict.Sighting(
            p["name"], p["is_worker"], p["states"][hook][0], p["states"][hook][1], p["is_driver"]
        )
        for p in processes
    ]


def enforce(required: dict[str, list[verdict.Sighting]]) -> None:
    hooks = runtime.engine.config.hooks if runtime.engine else {}
    problems = []
    for name, seen in required.items():
        if problem := verdict.shortfall(name, seen, hooks[name].process):
            unused = all(sighting.state in ("waiting", "applied") for sighting in seen)
            hint = (
                unused and hooks[name].process == "worker" and hooks[name].defined_in != str(config.BUNDLED)
            )
            problems.append(
                problem + ' (if it is meant for another process, give it process = "engine" or "api")' * hint
            )
    if problems:
        raise HookError("RADIANCE_REQUIRE is not met: " + "; ".join(problems))


def describe(ready: bool) -> Answer:
    """This process's answer to the driver."""
    answer: Answer = {"process": f"pid {os.getpid()} on {os.uname().nodename}"}
    if (engine := runtime.engine) is None:
        return answer
    if ready:
        engine.catch_up()
        summary.write(engine, "ready", "worker")
        answer["board"] = board.address()
        if "engine" not in engine.roles:  # the driver has the scheduler still to build
            follow_late_hooks(engine)
    statuses = [ledger.status() for ledger in engine.ledgers.values()]
    return answer | {
        "fingerprint": identity.fingerprint(engine),
        "states": {status.name: (status.state, status.reason) for status in statuses},
        "origin": {**engine.log.identity, "pid": os.getpid(), "host": os.uname().nodename},
        "outcomes": {name: tuple(outcome) for name, outcome in summary.outcomes(engine).items()},
        "advice": advice.flags,
        "races": races,
    }


def _question(ready: bool) -> Callable[[Any], Answer]:
    # A nested function is pickled by value, so it also runs in a worker that cannot import this package.
    def ask(worker: Any) -> dict[str, Any]:
        import os
        import sys

        answer = {"process": f"pid {os.getpid()} on {os.uname().nodename}"}
        if "radiance_hooks.engine.runtime" in sys.modules:
            from radiance_hooks.hooks.lifecycle import driver

            answer = driver.describe(ready)
        return answer | {"name": f"worker {worker.rank} ({answer['process']})"}

    return ask


def _check_agreement(ours: Answer, workers: list[Answer]) -> None:
    problems = []
    for worker in workers:
        if "fingerprint" not in worker:
            problems.append(f"{worker['name']} has no hooks. Install radiance_hooks there and switch it on")
            continue
        expected, found = ours["fingerprint"], worker["fingerprint"]
        for part in expected | found:
            if expected.get(part) != found.get(part):
                there, here = found.get(part, "absent"), expected.get(part, "absent")
                problems.append(f"{worker['name']} differs in {part}: it has {there}, the driver {here}")
        # One rank running stock beside another running the hook would give wrong results, or hang.
        failed = {name: reason for name, (state, reason) in worker["states"].items() if state == "failed"}
        for name, reason in failed.items():
            if any(other.get("states", {}).get(name, ("failed",))[0] != "failed" for other in workers):
                problems.append(f"the hook {name} failed in {worker['name']} alone: {reason}")
    if problems:
        raise HookError("the workers do not agree: " + "; ".join(problems))


def _enforce_in(process: str) -> None:
    if (engine := runtime.engine) is not None:
        due = [name for name in engine.config.require if engine.config.hooks[name].process == process]
        enforce({name: sightings(name, _when_ready) for name in due})
