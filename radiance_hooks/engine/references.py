"""Turns `module:name` into the object, also while imports are still under way."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from radiance_hooks.engine.errors import PatchError, nearest
from radiance_hooks.engine.finder import Finder


def find_spec(name: str) -> ModuleSpec | None:
    """A module's spec, found without importing it or its parents."""
    if (spec := getattr(sys.modules.get(name), "__spec__", None)) is not None:
        return spec
    parent, _, child = name.rpartition(".")
    if not parent:
        finders = (f for f in sys.meta_path if type(f) is not Finder and hasattr(f, "find_spec"))
        return next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)
    parent_spec = find_spec(parent)
    folders = getattr(sys.modules.get(parent), "__path__", None)
    folders = folders or (parent_spec and parent_spec.submodule_search_locations)
    # By its last name alone: a namespace package would look its parent up in sys.modules.
    spec = PathFinder.find_spec(child, list(folders)) if folders else None
    if spec is not None and spec.submodule_search_locations is not None:
        spec.submodule_search_locations = list(spec.submodule_search_locations)
    return spec


def lookup(root: Any, path: str) -> Any:
    """The attribute at a dotted path. A class's last attribute is not bound: a static method stays one."""
    import wrapt

    try:
        return wrapt.resolve_path(root, path)[2]
    except AttributeError:
        parent, _, name = path.rpartition(".")
        owner = lookup(root, parent) if parent else root
        owner_name = getattr(owner, "__name__", parent)
        raise PatchError(f"{owner_name} has no attribute {name!r}. {nearest(name, dir(owner))}") from None


def resolve(reference: str) -> Any:
    module, _, path = reference.partition(":")
    __import__(module)
    return lookup(sys.modules[module], path)


def is_importing(name: str) -> bool:
    return bool(getattr(getattr(sys.modules.get(name), "__spec__", None), "_initializing", False))


def after_import(name: str, callback: Callable[[], None]) -> None:
    """Call back when an import that is already under way has ended.

    No loader can be put in its way any more. What Python does last is to clear the spec's `_initializing`,
    so the spec gets a class that notices.
    """
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is None:
        return
    plain: Any = type(spec)

    def on_set(self: ModuleSpec, attribute: str, value: Any) -> None:
        if attribute != "_initializing" or value:
            plain.__setattr__(self, attribute, value)
            return
        object.__setattr__(self, "__class__", plain)
        setattr(self, attribute, value)  # the class beneath may be another listener's
        if name in sys.modules:
            callback()

    object.__setattr__(spec, "__class__", type(plain.__name__, (plain,), {"__setattr__": on_set}))
    if not is_importing(name):  # it ended meanwhile, in another thread
        callback()
