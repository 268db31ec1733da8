"""The functions that `radiance_hooks` exports."""

import os
from collections.abc import Mapping
from typing import Any

from radiance_hooks.engine import config as configuration
from radiance_hooks.engine import finder, records, runtime, switches
from radiance_hooks.engine.adapters import runs_while_tracing
from radiance_hooks.engine.errors import ConfigError, HookError, KernelError, nearest
from radiance_hooks.engine.ledger import HookStatus, Ledger
from radiance_hooks.engine.post_load import LoadContext
from radiance_hooks.engine.schema import Enabled, Hook

__all__ = [
    "ConfigError",
    "HookError",
    "HookStatus",
    "KernelError",
    "LoadContext",
    "enabled",
    "fired",
    "install",
    "options",
    "skipped",
    "status",
    "uninstall",
]

_displaced: dict[str, str | None] = {}  # the variables that install() changed, as they were before
_misnamed: set[str] = set()


def install(config: str | os.PathLike[str] | None = None) -> dict[str, HookStatus]:
    """Switch the hooks on, in modules that are already imported too. Calling it again changes nothing.

    `config` takes the place of `RADIANCE_HOOKS_CONFIG`. vLLM's workers inherit both through the environment.
    """
    wanted = {} if os.environ.get(switches.MASTER) else {switches.MASTER: "1"}
    if config is not None:
        wanted[finder.CONFIG_VARIABLE] = os.fspath(config)
    configuration.load({**os.environ, **wanted})  # refuse a broken config before anything changes
    for variable in (*wanted, switches.RUN_ID):
        _displaced.setdefault(variable, os.environ.get(variable))
    os.environ.update(wanted)
    if watcher := finder.installed():
        watcher.forget_environment()
    runtime.refresh()
    return status()


def uninstall() -> None:
    """Put the original objects back and remove the finder. What a `call` or a post-load step did stays."""
    finder.uninstall()
    runtime.stop()
    while _displaced:
        variable, value = _displaced.popitem()
        os.environ.pop(variable, None)
        os.environ.update({} if value is None else {variable: value})


def status() -> dict[str, HookStatus]:
    """What has become of each hook in this process. Empty while the hooks are not installed."""
    engine = runtime.start() if finder.installed() else None
    return {name: ledger.status() for name, ledger in engine.ledgers.items()} if engine else {}


def options(hook: str) -> Mapping[str, Any]:
    """A hook's options, with the user's file and the environment applied."""
    return dict(_hook(hook).options)


def enabled(hook: str) -> Enabled:
    """True, False, or "auto" where the hook is to decide for itself."""
    return _hook(hook).enabled


@runs_while_tracing
def fired(hook: str | None = None, /, **fields: Any) -> None:
    """Report work done by a hook with `fires = "explicit"`. The first call for each `site` is logged."""
    if ledger := _reporting(hook or fields.pop("hook", None)):
        ledger.fired(records.as_text(fields.get("site", ledger.hook.name)), fields)


@runs_while_tracing
def skipped(hook: str | None = None, reason: str | None = None, /, **fields: Any) -> None:
    """Report that a hook is skipped, and why. Each distinct report is logged once."""
    if ledger := _reporting(hook or fields.pop("hook", None)):
        why = records.as_text(fields.pop("reason", "no reason is given") if reason is None else reason)
        ledger.report_skip(why, fields, partly=fields.pop("partly", False) is True)


def _reporting(name: object) -> Ledger | None:
    """A report is made in the middle of the model's work, so a wrong name raises only under `RADIANCE_STRICT`."""
    engine, name = runtime.engine, records.as_text(name)
    if engine is None or name in engine.ledgers:
        return engine.ledgers[name] if engine else None
    if engine.config.strict:
        _hook(name)
    if name not in _misnamed:
        _misnamed.add(name)
        reason = f"a report names the unknown hook {name!r}. {nearest(name, engine.ledgers)}"
        engine.log.emit("warning", "report.ignored", reason=reason)
    return None


def _hook(name: str) -> Hook:
    hooks = (
        runtime.engine.config if runtime.engine is not None else configuration.load(finder.environment())
    ).hooks
    if name not in hooks:
        raise ConfigError(f"unknown hook {name!r}. {nearest(name, hooks)}")
    return hooks[name]
