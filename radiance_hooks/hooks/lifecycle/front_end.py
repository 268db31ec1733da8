"""The API process's check. It is set up after the engine, so the driver cannot speak for its hooks."""

import asyncio
import json
import os
from typing import Any

from radiance_hooks.engine import runtime, summary, verdict
from radiance_hooks.engine.applier import Engine
from radiance_hooks.engine.errors import describe
from radiance_hooks.hooks.lifecycle import driver
from radiance_hooks.toolkit.wrapping import Args, Kwargs, Wrapped, argument

_PATIENCE = 10  # seconds for the engines to answer. An idle one takes milliseconds.


def note_role(wrapped: Wrapped, client: Any, args: Args, kwargs: Kwargs) -> Any:
    """Wraps `AsyncLLM.__init__`, which every kind of server runs."""
    if runtime.engine is not None:
        runtime.engine.roles.add("api")
    return wrapped(*args, **kwargs)


async def check_server(wrapped: Wrapped, instance: None, args: Args, kwargs: Kwargs) -> Any:
    """Wraps the stage that opens the HTTP server to requests."""
    client = getattr(argument(args, kwargs, 0, "app").state, "engine_client", None)
    if runtime.engine is not None and client is not None:  # a server that only renders prompts has no engine
        others = []
        if _needs_the_driver(runtime.engine):
            others = json.loads(await client.engine_core.call_utility_async(driver.ANSWERS))
        _check(runtime.engine, others)
        await _export_metrics(runtime.engine, client)
    return await wrapped(*args, **kwargs)


def check_offline(wrapped: Wrapped, llm: Any, args: Args, kwargs: Kwargs) -> Any:
    """Wraps `LLM.__init__`."""
    result = wrapped(*args, **kwargs)
    if runtime.engine is not None:
        others, client = list[driver.Answer](), llm.llm_engine.engine_core
        if _needs_the_driver(runtime.engine):
            in_this_process = "engine" in runtime.engine.roles
            others = json.loads(
                driver.answers(None) if in_this_process else client.call_utility(driver.ANSWERS)
            )
        _check(runtime.engine, others)
    return result


async def _export_metrics(engine: Engine, client: Any) -> None:
    """No server is to fail for want of our metrics. An engine on another node may even run without the hooks."""
    try:
        from radiance_hooks.hooks.lifecycle.metrics import Exporter

        core = client.engine_core
        questions = [core._call_utility_async(driver.ANSWERS, engine=each) for each in core.core_engines]
        answers = await asyncio.wait_for(asyncio.gather(*questions), _PATIENCE)
        Exporter(engine, list(map(json.loads, answers))).keep_refreshing()
    except Exception as error:
        reason = f"/metrics will not have the hooks' metrics: {describe(error)}"
        engine.log.emit("warning", "metrics.unavailable", reason=reason)


def _needs_the_driver(engine: Engine) -> bool:
    return any(engine.config.hooks[name].process == "any" for name in engine.config.require)


def _check(engine: Engine, others: list[driver.Answer]) -> None:
    engine.roles.add("api")
    engine.catch_up()
    ours = [name for name, hook in engine.config.hooks.items() if hook.process in ("api", "any")]
    summary.write(engine, "ready", *(("api",) if "engine" in engine.roles else ("api", "any")))
    driver.follow_late_hooks(engine)

    def sightings(name: str) -> list[verdict.Sighting]:
        status = engine.ledgers[name].status()
        here = verdict.Sighting(
            f"the API process (pid {os.getpid()})", False, status.state, status.reason, True
        )
        return (
            [here, *driver.sightings(name, others)] if engine.config.hooks[name].process == "any" else [here]
        )

    driver.enforce({name: sightings(name) for name in engine.config.require if name in ours})
