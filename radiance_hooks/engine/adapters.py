"""Plain functions that carry a patch. torch.compile silently skips wrapt's proxies, and traces these.

A wrapper keeps its target's kind and signature, and can be pickled. It cannot keep these things:

- Where a subclass takes a wrapped, inherited method from a mixin, `inspect` shows the base's signature and
  docstring. If the mixin has another kind of attribute there, the hook fails. If the base's method is a coroutine
  or generator function, a plain method of the mixin behaves as one too.
- In compiled code, such a subclass reaches the mixin even through `Class.method(self)`, and such a static method
  is an error.
- Nothing runs when a generator function is called, not even Python's check of the arguments.
- `__code__` and `__defaults__` are the engine's. `inspect.signature` gives the original's parameters, and so does
  `inspect.getfullargspec` unless an annotation is a string.
- A deep copy of an object whose own method is wrapped still calls the first object.
- A wrapped abstract method no longer keeps later subclasses abstract, if the named class only inherits it.
- A function that is wrapped under another name takes that name, for pickle. A reference to the original that was
  stored outside a module can no longer be pickled.
"""

import copy
import functools
import inspect
import operator
from collections.abc import Callable
from types import ClassMethodDescriptorType, FunctionType, MethodType
from typing import Any, TypeVar

import wrapt

from radiance_hooks.engine.errors import PatchError
from radiance_hooks.engine.likeness import Function, resembling, same_kind

# Counts one call, and says whether the patch is still in force: a reference saved earlier outlives removal.
Enter = Callable[[], bool]
F = TypeVar("F", bound=Function)

_METHOD_MAKERS = (functools.partialmethod, functools.singledispatchmethod)


def runs_while_tracing(function: F) -> F:
    """Have torch.compile run `function` once, when it traces the caller, and keep it out of the graph.

    This is `torch.compiler.assume_constant_result` without importing torch. It leaves no guard behind, so
    counting a call never causes a recompilation.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_tracing() -> bool:
    """This is `torch.compiler.is_dynamo_compiling` without importing torch."""
    return False


is_tracing._torchdynamo_inline = lambda: True  # type: ignore[attr-defined]


def wrapped(inner: Any, wrapper: Function, enter: Enter, on_class: bool) -> Any:
    """`inner` behind a wrapper of wrapt's convention, as the same kind of attribute."""
    if isinstance(inner, staticmethod):  # `__get__`, because another library's proxy may lie around it
        return staticmethod(_around_function(inner.__get__(None, object), wrapper, enter))
    if isinstance(inner, classmethod | ClassMethodDescriptorType):
        return classmethod(_around_method(_taking_the_class(inner), wrapper, enter, binds=False))
    if (getter := getter_of(inner)) is not None:
        return with_getter(inner, _around_method(getter, wrapper, enter, binds=False))
    if inspect.isclass(inner):
        raise PatchError("the target is a class: wrap its __init__, or replace it")
    if not callable(inner) or hasattr(inner, "__getitem__"):
        raise PatchError(f"the target is a {type(inner).__name__}, not a function: it can only be replaced")
    if on_class and binds_instance(inner):
        return _around_method(inner, wrapper, enter)
    call = _around_function(inner, wrapper, enter)
    # torch.compile knows partials and torch's own operators by their class, and would look through a proxy.
    compiler_knows = isinstance(inner, functools.partial) or type(inner).__module__.startswith("torch._")
    if not (inspect.isroutine(inner) or compiler_knows):
        return _object_calling(inner, call)
    return staticmethod(call) if on_class else call


def substitute(original: Any, new: Any, enter: Enter) -> Any:
    """`new`, counting its calls, as the same kind of attribute as `original`. Other objects go in as they are."""
    function = _bare(new)
    if isinstance(original, staticmethod | classmethod) and callable(function):
        kind = staticmethod if isinstance(original, staticmethod) else classmethod
        return kind(_counted(function, original.__func__, enter))
    if not inspect.isfunction(function):
        return new
    if isinstance(new, functools.cached_property):
        return type(new)(_counted(function, getter_of(original) or function, enter))
    if isinstance(original, property | functools.cached_property):
        return with_getter(original, _counted(function, getter_of(original), enter))
    if hasattr(type(original), "__get__") and not (
        callable(original) or isinstance(original, _METHOD_MAKERS)
    ):
        kind_name = type(original).__name__
        raise PatchError(
            f"the target is a {kind_name}, and a function would be read as a method: give a {kind_name}"
        )
    counted = _counted(function, original if callable(original) else function, enter)
    return type(new)(counted) if new is not function and not callable(original) else counted


def counts_calls(value: Any) -> bool:
    return inspect.isfunction(_bare(value))


def is_adapter(value: Any) -> bool:
    """False for a replacement that went in as it is."""
    return counts_calls(value) or isinstance(value, _CallableObject)


def binds_instance(value: Any) -> bool:
    """Whether a class's callable attribute receives the instance as its first argument."""
    return hasattr(type(value), "__get__") and not isinstance(value, MethodType | functools.partial)


def getter_of(value: Any) -> Function | None:
    """The function behind a property or a cached property."""
    if isinstance(value, functools.cached_property):
        return value.func
    return value.fget if isinstance(value, property) else None


def with_getter(value: Any, getter: Function) -> Any:
    """A copy of a property or a cached property that calls `getter`."""
    if isinstance(value, property):
        return value.getter(getter)
    cached = copy.copy(value)
    cached.func = getter
    return cached


def _bare(value: Any) -> Any:
    if isinstance(value, functools.cached_property):
        return value.func
    return value.__func__ if isinstance(value, staticmethod | classmethod) else value


def _taking_the_class(method: Any) -> Function:
    if type(method) is classmethod and callable(method.__func__):
        return method.__func__
    model = getattr(method, "__func__", method)
    if not callable(model):
        raise PatchError("the target is a property of the class, not a function: it can only be replaced")

    def call(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return method.__get__(None, cls)(*args, **kwargs)

    return resembling(model, same_kind(call, model))


def _counted(function: Function, original: Any, enter: Enter) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs) if enter() else original(*args, **kwargs)

    counted = resembling(function, same_kind(call, function, original))
    if inspect.isfunction(original):
        counted.__module__, counted.__name__ = original.__module__, original.__name__
        counted.__qualname__ = original.__qualname__
    return counted


def _around_function(inner: Function, wrapper: Function, enter: Enter) -> Function:
    instance = inner.__self__ if inspect.isroutine(inner) and hasattr(inner, "__self__") else None
    instance = None if inspect.ismodule(instance) else instance  # a function written in C names its module

    def call(*args: Any, **kwargs: Any) -> Any:
        if enter():
            return wrapper(inner, instance, args, kwargs)
        return inner(*args, **kwargs)

    return resembling(inner, same_kind(call, inner))


def _around_method(inner: Any, wrapper: Function, enter: Enter, binds: bool = True) -> Function:
    plain = type(inner) is FunctionType or not binds

    def call(*args: Any, **kwargs: Any) -> Any:
        if not args or args[0] is None:  # called on the class, with no instance to bind
            return wrapper(inner, None, args, kwargs) if enter() else inner(*args, **kwargs)
        self = args[0]
        if is_tracing():
            bound: Function = _TracedMethod(inner, self)
        else:  # a descriptor other than a plain function binds in its own way
            bound = MethodType(inner, self) if plain else inner.__get__(self, type(self))
        return wrapper(bound, self, args[1:], kwargs) if enter() else bound(*args[1:], **kwargs)

    return resembling(inner, same_kind(call, inner))


class _TracedMethod:
    """Stands for a bound method in compiled code: torch 2.11 can trace neither way of making one."""

    def __init__(self, function: Function, instance: Any) -> None:
        self.__func__, self.__self__ = function, instance

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__func__, name)


class _CallableObject(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A callable object has methods and state, which a function could not share with it."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ([self.__wrapped__], 0)  # the copy is a new object, and so not the target

    def __copy__(self) -> Any:
        return copy.copy(self.__wrapped__)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)


def _object_calling(inner: Any, call: Function) -> Any:
    class Patched(_CallableObject):  # torch.compile traces the `__call__` of the class
        def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
            return call(*args, **kwargs)

    return Patched(inner)
