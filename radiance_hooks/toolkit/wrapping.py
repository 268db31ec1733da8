"""The types of wrapt's convention, `f(wrapped, instance, args, kwargs)`."""

from collections.abc import Callable
from typing import Any

Wrapped = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def argument(args: Args, kwargs: Kwargs, at: int, name: str) -> Any:
    """One argument of the wrapped call, however it was passed. None if it was left out."""
    return args[at] if at < len(args) else kwargs.get(name)
