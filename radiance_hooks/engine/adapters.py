"""Plain functions that carry a patch. torch.compile silently skips wrapt's proxies, and traces these."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from radiance_hooks.engine.errors import PatchError

Function = Callable[..., Any]
# Counts one call, and says whether the patch is still in force: a reference saved earlier outlives removal.
Enter = Callable[[], bool]
F = TypeVar("F", bound=Function)


def runs_while_tracing(function: F) -> F:
    """Have torch.compile run `function` once, when it traces the caller, and keep it out of the graph.

    This is `torch.compiler.assume_constant_result` without importing torch. It leaves no guard behind, so
    counting a call never causes a recompilation.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def wrapped(inner: Any, wrapper: Function, enter: Enter, on_class: bool) -> Any:
    """`inner` behind a wrapper of wrapt's convention, as the same kind of attribute."""
    if isinstance(inner, staticmethod):
        return staticmethod(_around_function(inner.__func__, wrapper, enter))
    if isinstance(inner, classmethod):
        return classmethod(_around_method(inner.__func__, wrapper, enter))
    if isinstance(inner, property) and inner.fget is not None:
        return inner.getter(_around_method(inner.fget, wrapper, enter))
    if inspect.isclass(inner):
        raise PatchError("the target is a class: wrap its __init__, or replace it")
    if not callable(inner) or hasattr(inner, "__getitem__"):
        raise PatchError(f"the target is a {type(inner).__name__}, not a function: it can only be replaced")
    if not on_class:
        return _around_function(inner, wrapper, enter)
    if hasattr(inner, "__get__") and not inspect.ismethod(inner):
        return _around_method(inner, wrapper, enter)
    return staticmethod(_around_function(inner, wrapper, enter))


def substitute(original: Any, new: Any, enter: Enter) -> Any:
    """`new`, counting its calls, as the same kind of attribute as `original`. Other objects go in as they are."""
    function = _bare(new)
    if isinstance(original, staticmethod | classmethod) and callable(function):
        return type(original)(_counted(function, original.__func__, enter))
    if not inspect.isfunction(function):
        return new
    if isinstance(original, property):
        return original.getter(_counted(function, original.fget, enter))
    counted = _counted(function, original if callable(original) else function, enter)
    return type(new)(counted) if new is not function and not callable(original) else counted


def counts_calls(value: Any) -> bool:
    return inspect.isfunction(_bare(value))


def _bare(value: Any) -> Any:
    return value.__func__ if isinstance(value, staticmethod | classmethod) else value


def _counted(function: Function, original: Any, enter: Enter) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if enter() else original(*args, **kwargs)

    call = _resembling(function, call)
    if inspect.isfunction(original):  # pickle finds a function by these
        call.__module__, call.__name__ = original.__module__, original.__name__
        call.__qualname__ = original.__qualname__
    return call


def _around_function(inner: Function, wrapper: Function, enter: Enter) -> Function:
    instance = inner.__self__ if inspect.ismethod(inner) else None

    def call(*args: Any, **kwargs: Any) -> Any:
        if enter():
            return wrapper(inner, instance, args, kwargs)
        return inner(*args, **kwargs)

    return _resembling(inner, call)


def _around_method(inner: Function, wrapper: Function, enter: Enter) -> Function:
    partial = functools.partial  # torch 2.11 cannot trace `inner.__get__(self)`

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if enter():
            return wrapper(partial(inner, self), self, args, kwargs)
        return inner(self, *args, **kwargs)

    return _resembling(inner, call)


def _resembling(inner: Function, call: Function) -> Function:
    if inspect.iscoroutinefunction(inner):  # frameworks ask before they await
        start = call

        async def awaited(*args: Any, **kwargs: Any) -> Any:
            result = start(*args, **kwargs)
            return await result if inspect.isawaitable(result) else result

        call = awaited
    functools.update_wrapper(call, inner)
    for name in [name for name in vars(call) if name.startswith(("_torchdynamo", "_dynamo"))]:
        delattr(call, name)  # copied marks would send the compiler straight to `inner`
    for name in ("cache_clear", "cache_info"):
        if hasattr(inner, name):
            setattr(call, name, getattr(inner, name))
    return call
