"""This process's engine: starting it, following late variables, forks, and the summary."""

import atexit
import os
import sys
import threading
from typing import Any

from radiance_hooks.engine import board, config, finder, summary, switches
from radiance_hooks.engine.applier import Engine
from radiance_hooks.engine.errors import HookError
from radiance_hooks.engine.events import EventLog
from radiance_hooks.engine.schema import PROCESSES, Config

engine: Engine | None = None
_lock = threading.RLock()
_configuring: set[int] = set()  # threads
_said_farewell = False


def start(importing: str | None = None) -> Engine | None:
    """The running engine, started if need be. None under `RADIANCE_HOOKS=0`."""
    if threading.get_ident() in _configuring:  # reading the config has imported a target. It is patched next.
        return None
    if engine is None or engine.config.user_file != (
        finder.environment().get(finder.CONFIG_VARIABLE) or None
    ):
        refresh(importing)
    return engine


def start_early() -> None:
    """From the shim. Python prints an error there and goes on, so leave it to be raised again by a later import."""
    try:
        start()
    except Exception:
        stop()
        raise


def refresh(importing: str | None = None) -> None:
    """Bring the hooks in line with the environment as it is now. Ray sets it after vLLM is imported."""
    if switches.flag(finder.environment(), switches.MASTER) is False:
        stop()
        return
    watcher = finder.install(start)
    _configuring.add(threading.get_ident())
    try:
        watcher.read_environment()
        wanted = config.load(watcher.environment())
        _anchor_path_variables(wanted)
        with _lock:
            running = _reconfigure(wanted, watcher)
    finally:
        _configuring.discard(threading.get_ident())
    running.catch_up(importing)


def stop() -> None:
    global engine
    with _lock:
        if engine is not None:
            engine.remove_all()
        engine = None


def from_plugin(variables: list[str], shim: str | None) -> None:
    """vLLM has loaded its plugins. These `RADIANCE_*` variables are set, and `shim` is on `PYTHONPATH`."""
    master = switches.flag(os.environ, switches.MASTER)
    if master is not None or finder.installed():
        refresh()
        return
    if shim is not None:
        refresh()
        other = getattr(sys.modules.get("sitecustomize"), "__file__", None)
        cause = f"{other} hid our sitecustomize" if other else "Python did not run our sitecustomize"
        emit(
            "warning",
            "hooks.late",
            reason=f"{cause}, so vLLM's plugin has started the hooks. Put {shim} first.",
        )
        return
    reason = "the hooks are not installed in this process. Use `radiance-hooks run`, or set RADIANCE_HOOKS=1."
    if "RADIANCE_REQUIRE" in variables:
        raise HookError(f"RADIANCE_REQUIRE is set, but {reason}")
    # A run id alone means that a parent had the hooks, and that they were lost on the way here.
    if variables := [
        name for name in variables if not switches.names_a_service(name, os.environ.get(name, ""))
    ]:
        log = EventLog(switches.log_settings(os.environ))
        log.emit("warning", "hooks.inactive", variables=variables, reason=reason)


def emit(level: str, event: str, /, **fields: Any) -> None:
    """Log an event of a hook's own, if the hooks are running."""
    if engine is not None:
        engine.log.emit(level, event, **fields)


def summarise(moment: str) -> None:
    """One `hook.summary` for each hook. It warns of those that should have done something by now."""
    if engine is not None:
        summary.write(engine, moment, *PROCESSES)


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
        and old.config.untested_vllm == wanted.untested_vllm
    ):
        old.config = wanted
        return old
    for ledger in old.in_force() if old else ():
        if ledger.targets and ledger.hook.name not in wanted.hooks:
            ledger.left_to_stock("the config has changed, and no longer has this hook")
    stop()
    new = Engine(wanted, log)
    if old:
        new.called, new.roles = old.called, old.roles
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
    board.forked()
    if engine is None:
        return
    engine.lock = threading.RLock()
    engine.roles.clear()
    engine.log.forked()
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
