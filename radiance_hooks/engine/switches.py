"""The `RADIANCE_*` variables. One that is empty counts as unset."""

import dataclasses
import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from radiance_hooks.engine import finder
from radiance_hooks.engine.errors import ConfigError, nearest
from radiance_hooks.engine.parse import anchor_path
from radiance_hooks.engine.schema import Enabled, Hook, LogSettings

MASTER = "RADIANCE_HOOKS"
RUN_ID = finder.RUN_ID
UNTESTED = "RADIANCE_UNTESTED_VLLM"
RACE = "RADIANCE_RACE"
GLOBAL_VARIABLES = (
    MASTER,
    RUN_ID,
    UNTESTED,
    RACE,
    "RADIANCE_HOOKS_CONFIG",
    "RADIANCE_STRICT",
    "RADIANCE_REQUIRE",
    "RADIANCE_LOG",
    "RADIANCE_LOG_LEVEL",
    "RADIANCE_LOG_FORMAT",
    "RADIANCE_CPU_PLATFORM",
)
LEVELS = ("debug", "info", "warning", "error", "critical")
_BOOLEANS = dict.fromkeys(("1", "true", "on", "yes"), True) | dict.fromkeys(
    ("0", "false", "off", "no"), False
)

_OF_A_SERVICE = re.compile(
    r".*_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?)"
)

Environment = Mapping[str, str]


def names_a_service(variable: str, value: str) -> bool:
    """Kubernetes sets such variables for each Service in the namespace, and one may be called `radiance-hooks`."""
    is_address = variable.endswith("_PORT") and value.startswith(("tcp://", "udp://", "sctp://"))
    return "__" not in variable and (is_address or _OF_A_SERVICE.fullmatch(variable) is not None)


def flag(environment: Environment, variable: str) -> bool | None:
    text = environment.get(variable, "").strip()
    return _boolean(variable, text) if text else None


def log_settings(environment: Environment) -> LogSettings:
    return LogSettings(
        anchor_path(environment.get("RADIANCE_LOG", ""), Path()) or None,
        _choice(environment, "RADIANCE_LOG_LEVEL", LEVELS) or "info",
        _choice(environment, "RADIANCE_LOG_FORMAT", ("console", "json")) or "console",
    )


def offer(hook: str) -> str:
    """What follows a reason that the user can overrule."""
    return f". Set RADIANCE_HOOK_{hook.upper()}=1 to switch it on here"


def race(environment: Environment) -> str:
    text = environment.get(RACE, "").strip().lower() or "auto"
    if text in ("auto", "tune"):
        return text
    return "on" if _boolean(RACE, text, ", auto or tune") else "off"


def required(environment: Environment, hooks: Collection[str]) -> tuple[str, ...]:
    names = tuple(environment.get("RADIANCE_REQUIRE", "").replace(",", " ").split())
    for name in names:
        if name not in hooks:
            raise ConfigError(f"RADIANCE_REQUIRE: unknown hook {name!r}. {nearest(name, hooks)}")
    return names


def variables(hook: Hook) -> dict[str, tuple[str, ...]]:
    """Each variable of a hook and the keys that it sets, weakest first: our own names beat aliases."""
    names = {hook.option_variable(option): option for option in hook.options}
    foreign = {name: keys for name, keys in hook.aliases.items() if name not in names}
    # An option's own variable may also be an alias that switches the hook on.
    own = {name: hook.aliases.get(name, (option,)) for name, option in names.items()}
    return {**foreign, **own, hook.variable: ("enabled",)}


def apply(hook: Hook, environment: Environment) -> Hook:
    """`hook` as the environment leaves it."""
    options, enabled, decided_by = dict(hook.options), hook.enabled, hook.decided_by
    for variable, keys in variables(hook).items():
        text = environment.get(variable, "")
        if not text.strip():
            continue
        if keys == ("enabled",):
            enabled, decided_by = _enabled(variable, text), variable
        for key in (key for key in keys if key != "enabled"):
            if key in hook.paths:
                options[key] = anchor_path(text, Path.cwd())
            else:
                options[key] = _typed_like(hook.options[key], variable, text)
            if "enabled" in keys and options[key]:  # setting it switches the hook on
                enabled, decided_by = True, variable
    return dataclasses.replace(hook, options=options, enabled=enabled, decided_by=decided_by)


def unknown(environment: Environment, hooks: Collection[Hook]) -> tuple[str, ...]:
    """`RADIANCE_*` variables that nothing reads. One that claims to be a hook's switch is an error."""
    valid = {*GLOBAL_VARIABLES, *(variable for hook in hooks for variable in variables(hook))}
    strays = sorted(name for name in environment if name.startswith("RADIANCE_") and name not in valid)
    strays = [name for name in strays if not names_a_service(name, environment[name])]
    for name in strays:
        if name.startswith(("RADIANCE_HOOK_", "RADIANCE_HOOKS_")) and environment[name]:
            raise ConfigError(f"{name}: no such hook or option. {nearest(name, valid)}")
    return tuple(name for name in strays if environment[name])


def _boolean(variable: str, text: str, also: str = "") -> bool:
    value = _BOOLEANS.get(text.strip().lower())
    if value is None:
        raise ConfigError(f"{variable}: expected 1/0, true/false, on/off or yes/no{also}, got {text!r}")
    return value


def _enabled(variable: str, text: str) -> Enabled:
    return "auto" if text.strip().lower() == "auto" else _boolean(variable, text, ", or auto")


def _choice(environment: Environment, variable: str, valid: Collection[str]) -> str:
    text = environment.get(variable, "").strip()
    if text and text.lower() not in valid:
        raise ConfigError(f"{variable}: unknown value {text!r}. {nearest(text, valid)}")
    return text.lower()


def _typed_like(default: Any, variable: str, text: str) -> Any:
    kind = type(default)
    if kind is bool:
        return _boolean(variable, text)
    if kind is list and not text.lstrip().startswith("["):
        items = [item.strip() for item in text.split(",") if item.strip()]
        return [_typed_like(default[0] if default else "", variable, item) for item in items]
    try:
        value = json.loads(text) if kind in (list, dict) else kind(text)
    except (ValueError, RecursionError):
        value = None
    if type(value) is not kind:
        raise ConfigError(f"{variable}: expected {kind.__name__}, like its default {default!r}, got {text!r}")
    return value
