"""The only bundled code that names vLLM's modules and classes.

`names.toml` declares them, and `names` offers each on first use, so one that is missing costs only the code that asks
for it. `reviewed/` has a record of each release that we have read. `compat` covers what differs between releases.
"""

import contextlib
import importlib
import sys
from types import ModuleType
from typing import Any

from radiance_hooks.engine import runtime
from radiance_hooks.engine.drift import declared

_found: dict[str, tuple[ModuleType, str]] = {}


class MissingName(ImportError):
    """This vLLM has the name in none of the declared places."""


def resolve(name: str) -> Any:
    """The object of this name. Only its location is cached, so a later patch by another hook is still seen."""
    if name not in _found:
        _found[name] = _locate(name)
    return getattr(*_found[name])


def find(name: str) -> Any:
    """The object, or None if this vLLM lacks it."""
    with contextlib.suppress(MissingName):
        return resolve(name)
    return None


def imported(*names: str) -> tuple[Any, ...]:
    """Those of the objects that vLLM has imported. Some modules cannot be imported on every platform."""
    places = (place for name in names for place in declared.places()[name])
    found = (getattr(sys.modules.get(module), attribute, None) for module, attribute in places)
    return tuple(each for each in found if each is not None)


def is_a(value: object, *names: str) -> bool:
    return isinstance(value, imported(*names))


def is_exactly(value: object, *names: str) -> bool:
    """A subclass may do more than the class that we know."""
    return type(value) in imported(*names)


def group(name: str) -> tuple[str, ...]:
    """The names in one table of names.toml."""
    return tuple(declared.groups()[name].names)


def is_reviewed(function: Any, group: str) -> bool:
    """Whether it is among the group's reviewed functions. A wrapper may copy a function's name, but not its globals."""
    module = getattr(function, "__globals__", {}).get("__name__")
    return f"{module}:{getattr(function, '__qualname__', '')}" in declared.groups()[group].reviewed


def why_unfit(hook: str, group: str) -> str | None:
    """Why the hook cannot use this group of names on this vLLM. For parts without their own patch or step."""
    return runtime.engine.why_without(hook, declared.groups()[group].part) if runtime.engine else None


def _locate(name: str) -> tuple[ModuleType, str]:
    failure = None
    for module, attribute in declared.places()[name]:
        try:
            if hasattr(holder := importlib.import_module(module), attribute):
                return holder, attribute
        except ImportError as error:
            failure = failure or error
    module, attribute = declared.places()[name][0]
    raise MissingName(f"this vLLM has no {module}:{attribute}" + f" ({failure})" * bool(failure)) from failure
