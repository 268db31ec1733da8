"""The driver's checks. It asks each worker, since a collective among workers would hang on one without hooks."""

import os
from collections.abc import Callable
from typing import Any

from radiance_hooks.engine import identity, runtime, verdict
from radiance_hooks.engine.errors import HookError
from radiance_hooks.toolkit.wrapping import Args, Kwargs, Wrapped

Answer = dict[str, Any]


def check_workers(wrapped: Wrapped, core: Any, args: Args, kwargs: Kwargs) -> Any:
    """Wraps the stage that profiles, compiles and warms up the model."""
    ours = describe(ready=False)
    _check_agreement(ours, core.model_executor.collective_rpc(_question(ready=False)))
    result = wrapped(*args, **kwargs)
    workers = core.model_executor.collective_rpc(_question(ready=True))
    is_worker = any(worker["process"] == ours["process"] for worker in workers)
    _check_required(workers, [] if is_worker else [describe(ready=True)])
    return result


def describe(ready: bool) -> Answer:
    """This process's answer to the driver."""
    answer: Answer = {"process": f"pid {os.getpid()} on {os.uname().nodename}"}
    if (engine := runtime.engine) is None:
        return answer
    if ready:
        engine.catch_up()
        runtime.summarise("ready")
    statuses = [ledger.status() for ledger in engine.ledgers.values()]
    return answer | {
        "fingerprint": identity.fingerprint(engine),
        "states": {status.name: (status.state, status.reason) for status in statuses},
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


def _check_required(workers: list[Answer], others: list[Answer]) -> None:
    def shortfall(name: str) -> str | None:
        sightings = [verdict.Sighting(w["name"], True, *w["states"][name]) for w in workers]
        sightings += [verdict.Sighting("the driver", False, *other["states"][name]) for other in others]
        return verdict.shortfall(name, sightings)

    required = runtime.engine.config.require if runtime.engine else ()
    if problems := list(filter(None, map(shortfall, required))):
        raise HookError("RADIANCE_REQUIRE is not met: " + "; ".join(problems))
