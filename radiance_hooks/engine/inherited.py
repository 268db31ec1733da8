"""Wrappers on an attribute that a class inherits.

The wrapper is set on that class, where it hides whatever comes next in the method order of a subclass, such as a
mixin's override. So each use looks at the receiver's class, and takes a detour if that has something else there.
This is done in plain functions, because torch.compile cannot follow `super()` through a descriptor of ours.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import ClassMethodDescriptorType
from typing import Any

from radiance_hooks.engine import adapters, call_site
from radiance_hooks.engine.errors import HookError, PatchError
from radiance_hooks.engine.likeness import Function, resembling, same_kind

Wrap = Callable[[Any], Any]  # puts the wrappers around an attribute


class _Inheritance:
    def __init__(self, owner: type, name: str, attribute: Any, wrap: Wrap) -> None:
        self.owner, self.name, self.wrap = owner, name, wrap
        self.attribute = attribute  # what the owner itself inherits
        self.usual = wrap(_tolerant(attribute))
        self._wrapped = {id(attribute): (attribute, self.usual)}

    def detour(self, cls: type) -> int:
        """Where in the method order of `cls` something other than `attribute` is hidden. 0 if nothing is."""
        base = holder(self.owner, self.name, cls) if self.owner in cls.__mro__ else None
        return 0 if base is None or base.__dict__[self.name] is self.attribute else cls.__mro__.index(base)

    def hidden(self, cls: type) -> Any:
        place = self.detour(cls)
        return cls.__mro__[place].__dict__[self.name] if place else self.attribute

    def diverts(self, cls: type) -> bool:
        """Whether `cls` takes a detour, here or in a base that has such a wrapper too."""
        beneath = _inheritance_of(self.attribute)
        return bool(self.detour(cls)) or (beneath is not None and beneath.diverts(cls))

    def seen_from(self, cls: type) -> Any:
        """The attribute that `cls` would have inherited, with the wrappers around it and no further detour."""
        found = self.hidden(cls)
        if beneath := _inheritance_of(found):
            found = beneath.seen_from(cls)
        if id(found) not in self._wrapped:
            value = self.wrap(found) if callable(found) else found  # a mixin may have put None there
            if isinstance(value, staticmethod):  # so that pickle finds it
                value.__func__.__module__ = cls.__module__
                value.__func__.__qualname__ = f"{cls.__qualname__}.{self.name}"
            self._wrapped[id(found)] = found, value
        return self._wrapped[id(found)][1]


def _inheritance_of(attribute: Any) -> _Inheritance | None:
    """The record behind one of our wrappers, or None.

    `functools.wraps` copies the mark to other functions, so the mark must name this very attribute.
    """
    marked, inheritance = getattr(attribute, "__dict__", {}).get("_radiance_inherited", (None, None))
    return inheritance if marked is attribute else None


def _marked(attribute: Any, inheritance: _Inheritance) -> Any:
    attribute._radiance_inherited = attribute, inheritance
    return attribute


def holder(owner: type, name: str, seen_from: type) -> type | None:
    """The class that provides `name` behind `owner`, in the method order of `seen_from`."""
    order = seen_from.__mro__
    for base in order[order.index(owner) + 1 :]:
        if name in base.__dict__:
            return base
    return None


def wrapped(owner: type, name: str, base: type, wrap: Wrap) -> Any:
    """What to set on `owner`, which inherits `name` from `base`."""
    inheritance = _Inheritance(owner, name, vars(base)[name], wrap)
    kind = _kind(inheritance.attribute)
    if kind == "static method":
        return _static(inheritance)
    for cls in _subclasses(owner):
        if (other := _kind(inheritance.hidden(cls))) != kind:
            problem = f"the {kind} is inherited, and a wrapper would hide the {other} that {cls.__name__} has instead"
            raise PatchError(f"{problem}: wrap it on {base.__name__}")
    if kind in ("method", "class method"):
        return _method(inheritance, on_class=kind == "class method")
    return _property(inheritance)


def _kind(attribute: Any) -> str:
    if isinstance(attribute, classmethod | ClassMethodDescriptorType):
        return "class method"
    if isinstance(attribute, property | functools.cached_property):
        return "property" if isinstance(attribute, property) else "cached property"
    if not callable(attribute):
        return type(attribute).__name__
    return (
        "method"
        if adapters.binds_instance(attribute) and not isinstance(attribute, staticmethod)
        else "static method"
    )


def _subclasses(cls: type) -> Iterator[type]:
    child: type
    for child in type.__subclasses__(cls):
        yield child
        yield from _subclasses(child)


def _method(inheritance: _Inheritance, on_class: bool) -> Any:
    owner, name = inheritance.owner, inheritance.name
    direct = inheritance.usual.__func__ if on_class else inheritance.usual

    @adapters.runs_while_tracing
    def diverts(cls: type) -> bool:
        return inheritance.diverts(cls)

    def next_in_order(receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(owner, receiver), name)(*args, **kwargs)

    detoured = inheritance.wrap(resembling(direct, next_in_order))

    def call(*args: Any, **kwargs: Any) -> Any:
        if not (args and diverts(args[0] if on_class else type(args[0]))):
            return direct(*args, **kwargs)
        # `Class.method(self)` follows the order of that class, and not the receiver's.
        if not on_class and not adapters.is_tracing() and (cls := call_site.named_class(name)):
            return inheritance.seen_from(cls)(*args, **kwargs)
        return detoured(*args, **kwargs)

    method = _concrete(resembling(direct, same_kind(call, direct)))
    return classmethod(method) if on_class else _marked(method, inheritance)


def _property(inheritance: _Inheritance) -> Any:
    name, usual = inheritance.name, inheritance.usual
    direct: Any = adapters.getter_of(usual)

    @adapters.runs_while_tracing
    def detour(cls: type) -> int:
        return inheritance.detour(cls)

    def next_in_order(self: Any) -> Any:
        found = type(self).__mro__[detour(type(self))].__dict__[name]
        if type(found) is property:  # torch.compile can trace this, and not `__get__`
            return found.fget(self)  # type: ignore[misc]
        return found.__get__(self, type(self)) if hasattr(type(found), "__get__") else found

    detoured = inheritance.wrap(resembling(direct, next_in_order))

    def get(self: Any) -> Any:
        return detoured(self) if detour(type(self)) else direct(self)

    def assign(self: Any, value: Any) -> None:
        inheritance.hidden(type(self)).__set__(self, value)

    def delete(self: Any) -> None:
        inheritance.hidden(type(self)).__delete__(self)

    routed = adapters.with_getter(usual, _concrete(resembling(direct, get)))
    return routed.setter(assign).deleter(delete) if isinstance(routed, property) else routed


def _static(inheritance: _Inheritance) -> Any:
    """A static method has no receiver, so only `__get__` learns of the class."""
    usual = inheritance.usual
    direct = usual.__func__ if isinstance(usual, staticmethod) else usual

    @adapters.runs_while_tracing
    def refuse_detours() -> None:
        if cls := next(filter(inheritance.diverts, _subclasses(inheritance.owner)), None):
            raise HookError(
                f"torch.compile would skip the static method {inheritance.name} that {cls.__name__} gets from a "
                f"mixin, because it is wrapped on {inheritance.owner.__name__}. Wrap it where it is defined."
            )

    def call(*args: Any, **kwargs: Any) -> Any:
        if adapters.is_tracing():  # torch.compile does not call `__get__`
            refuse_detours()
        return direct(*args, **kwargs)

    class Static(staticmethod):  # type: ignore[type-arg]
        def __get__(self, instance: Any, cls: type | None = None) -> Any:
            cls = cls or type(instance)
            if not inheritance.diverts(cls):
                return self.__func__
            found = inheritance.hidden(cls)
            found = inheritance.seen_from(cls) if _kind(found) == "static method" else found
            return found.__get__(instance, cls) if hasattr(type(found), "__get__") else found

    function = (
        _concrete(resembling(direct, same_kind(call, direct))) if inspect.isfunction(direct) else direct
    )
    return _marked(Static(function), inheritance)


def _concrete(function: Function) -> Function:
    """Left abstract, it would keep a later subclass abstract although its mixin implements the method."""
    vars(function).pop("__isabstractmethod__", None)
    return function


def _tolerant(method: Any) -> Any:
    """`object.__init__` and `object.__new__` ignore the arguments meant for each other, until overridden."""
    is_new = method is object.__new__
    if not is_new and method is not object.__init__:
        return method

    def call(receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
        ignores = (
            receiver.__init__ is not object.__init__ if is_new else receiver.__new__ is not object.__new__
        )
        return method(receiver) if ignores else method(receiver, *args, **kwargs)

    return staticmethod(resembling(method, call)) if is_new else resembling(method, call)
