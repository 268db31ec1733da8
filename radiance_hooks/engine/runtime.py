"""This process's engine: starting it, following late variables, forks, and the summary."""

import atexit
import os
import sys
import threading
from typing import Any

from radiance_hooks.engine import config, finder, switches
from radiance_hooks.engine.applier import Engine
from radiance_hooks.engine.errors import HookError
from radiance_hooks.engine.events import EventLog
from radiance_hooks.engine.schema import Config

engine: Engine | None = None
_lock = threading.RLock()
_said_farewell = False


def start(importing: str | None = None) -> Engine | None:
    """The running engine, started if need be. None under `RADIANCE_HOOKS=0`."""
    if engine is None or engine.config.user_file != (os.environ.get(finder.CONFIG_VARIABLE) or None):
        refresh(importing)
    return engine


def refresh(importing: str | None = None) -> None:
    """Bring the hooks in line with the environment as it is now. Ray sets it after vLLM is imported."""
    if switches.flag(os.environ, switches.MASTER) is False:
        stop()
        return
    watcher = finder.install()
    wanted = config.load()
    _anchor_path_variables(wanted)
    with _lock:
        running = _reconfigure(wanted, watcher)
    running.catch_up(importing)


def stop() -> None:
    global engine
    with _lock:
        if engine is not None:
            engine.remove_all()
        engine = None


def from_plugin(variables: list[str]) -> None:
    """vLLM has loaded its plugins, and these `RADIANCE_*` variables are set."""
    master = switches.flag(os.environ, switches.MASTER)
    if master is not None or finder.installed():
        refresh()
        return
    reason = "the hooks are not installed in this process. Use `radiance-hooks run`, or set RADIANCE_HOOKS=1."
    if "RADIANCE_REQUIRE" in variables:
        raise HookError(f"RADIANCE_REQUIRE is set, but {reason}")
    if variables := [name for name in variables if name != switches.RUN_ID]:
        log = EventLog(switches.log_settings(os.environ))
        log.emit("warning", "hooks.inactive", variables=variables, reason=reason)


def emit(level: str, event: str, /, **fields: Any) -> None:
    """Log an event of a hook's own, if the hooks are running."""
    if engine is not None:
        engine.log.record(level, event, fields)


def summarise(moment: str) -> None:
    """One `hook.summary` for each hook. It warns of those that should have done something by now."""
    if engine is None:
        return
    # vLLM's front end and scheduler import the model's code and never run it.
    runs_the_model = "rank" in engine.log.identity or "vllm" not in sys.modules
    for name, ledger in engine.ledgers.items():
        status = ledger.status()
        level, reason = "info", status.reason
        if status.state == "failed":
            level = "warning"
        elif "vllm" not in sys.modules and ledger.hook.defined_in == str(config.BUNDLED):
            continue
        elif status.state in ("applied", "waiting") and runs_the_model:
            modules = ", ".join(dict.fromkeys(patch.module for patch in engine.waiting[name]))
            never = (
                "applied, but it never fired" if status.targets else f"never imported: {modules or 'a model'}"
            )
            level, reason = "warning", never
        elif status.state != "fired" and not runs_the_model:
            level = "debug"
        fields = {
            "state": status.state,
            "reason": reason,
            "calls": status.calls,
            "patches": len(status.targets),
        }
        engine.log.emit(level, "hook.summary", hook=name, at=moment, **fields)


def farewell() -> None:
    global _said_farewell
    if not _said_farewell:
        _said_farewell = True
        summarise("exit")


def _reconfigure(wanted: Config, watcher: finder.Finder) -> Engine:
    global engine
    old = engine
    log = old.log if old else EventLog(wanted.log)
    log.settings = wanted.log
    if (
        old
        and list(old.config.hooks.values()) == list(wanted.hooks.values())
        and old.config.require == wanted.require
    ):
        old.config = wanted
        return old
    stop()
    new = Engine(wanted, log)
    new.called = old.called if old else set()
    if wanted.ignored_variables:
        reason = "no hook reads these variables"
        log.emit("warning", "config.ignored", variables=list(wanted.ignored_variables), reason=reason)
    watcher.watch(new.decide())
    engine = new
    _follow_multiprocessing()
    return new


def _anchor_path_variables(wanted: Config) -> None:
    """Make options that are paths absolute in the environment, for children in another directory."""
    for hook in wanted.hooks.values():
        for variable, keys in switches.variables(hook).items():
            if os.environ.get(variable, "").strip() and set(keys) & set(hook.paths):
                os.environ[variable] = os.path.abspath(os.path.expanduser(os.environ[variable]))


def _after_fork() -> None:
    global _lock, _said_farewell
    _lock, _said_farewell = threading.RLock(), False
    if engine is None:
        return
    engine.lock = threading.RLock()
    engine.log.identity.clear()
    for ledger in engine.ledgers.values():
        ledger.forked()
    _follow_multiprocessing()


def _follow_multiprocessing() -> None:
    """Its children leave without running atexit, and drop the finalizers set before they started."""
    if util := sys.modules.get("multiprocessing.util"):

        def arm(_: object) -> None:
            util.Finalize(None, farewell, exitpriority=0)

        arm(None)
        util.register_after_fork(farewell, arm)


atexit.register(farewell)
os.register_at_fork(after_in_child=_after_fork)
