"""The types of wrapt's convention, `f(wrapped, instance, args, kwargs)`."""

from collections.abc import Callable, Iterable
from typing import Any

Wrapped = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def has_forward_hooks(modules: Iterable[Any]) -> bool:
    """A forward hook may be added long after the check at load, and would not run on a module that we bypass."""
    return any(module._forward_hooks or module._forward_pre_hooks for module in modules)


def argument(args: Args, kwargs: Kwargs, at: int, name: str) -> Any:
    """One argument of the wrapped call, however it was passed. None if it was left out."""
    return args[at] if at < len(args) else kwargs.get(name)
