"""Patched attributes. Each is rebuilt from its original whenever a layer comes or goes."""

import inspect
import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, fields, is_dataclass
from threading import get_ident
from types import FunctionType, ModuleType
from typing import Any

import wrapt

from radiance_hooks.engine import adapters, inherited, references
from radiance_hooks.engine.errors import PatchError
from radiance_hooks.engine.events import writers
from radiance_hooks.engine.schema import Patch

_ABSENT: Any = object()
# Where msgspec, pydantic and NamedTuple list their fields.
_FIELD_LISTINGS = ("__struct_fields__", "__pydantic_fields__", "_field_defaults")


@dataclass(eq=False)
class Layer:
    """One patch on one attribute."""

    hook: str
    patch: Patch
    value: Any
    order: tuple[int, int]  # higher is further out
    count: Callable[[], None] | None
    live: bool = True

    def enter(self) -> adapters.Enter:
        count = self.count

        @adapters.runs_while_tracing
        def enter() -> bool:
            if writers and get_ident() in writers:  # the log uses functions that a hook may have patched
                return False
            if count is not None and self.live:
                count()
            return self.live

        return enter


@dataclass(eq=False)
class Slot:
    owner: Any
    name: str
    own: Any  # what the owner itself held; absent if the attribute is inherited or added
    installed: Any
    layers: list[Layer] = field(default_factory=list)

    @property
    def on_top(self) -> bool:
        """False once somebody else has assigned the attribute. Their object is then left alone."""
        return _held(self.owner, self.name) is self.installed

    def rebuild(self) -> None:
        value = self._patched() if self.layers else self.own
        if value is self.installed:
            return
        if value is _ABSENT:
            delattr(self.owner, self.name)
        else:
            wrapt.apply_patch(self.owner, self.name, value)
        previous, self.installed = self.installed, value
        if isinstance(self.owner, ModuleType) and callable(previous) and value is not _ABSENT:
            self._repair_aliases(previous)

    def _patched(self) -> Any:
        layers = sorted(self.layers, key=lambda layer: (layer.patch.verb == "wrap", layer.order))
        on_class, innermost = inspect.isclass(self.owner), layers[0]

        def stack(value: Any) -> Any:
            for layer in layers:
                if layer.patch.verb != "wrap":
                    value = adapters.substitute(value, layer.value, layer.enter())
                elif value is not _ABSENT:  # absent again if the hook that added it was taken back
                    value = adapters.wrapped(value, layer.value, layer.enter(), on_class)
            return value

        if self.own is not _ABSENT or not on_class:
            value = stack(_provided(self.owner, self.name) if self.own is _ABSENT else self.own)
        elif (base := inherited.holder(self.owner, self.name, self.owner)) is None:
            value = stack(_ABSENT)
        elif innermost.patch.verb == "wrap":
            value = inherited.wrapped(self.owner, self.name, base, stack)
        else:
            value = stack(vars(base)[self.name])
        if value is not innermost.value:
            self._make_picklable(value, innermost.patch)
        if on_class and innermost.patch.verb != "wrap" and hasattr(type(value), "__set_name__"):
            value.__set_name__(self.owner, self.name)  # Python does so only for what a class body defines
        return value

    def _make_picklable(self, value: Any, patch: Patch) -> None:
        """pickle stores a function's module and name, and refuses one that it does not find there again."""
        function = value.__func__ if isinstance(value, staticmethod) else value
        if isinstance(value, classmethod) and patch.verb != "wrap":
            value.__func__.__name__ = self.name
        if type(function) is not FunctionType:
            return
        if patch.verb != "wrap":  # a bound method is stored by this name
            function.__name__ = self.name
        *path, name = function.__qualname__.split(".")
        home: Any = sys.modules.get(function.__module__)
        for part in path:
            home = getattr(home, part, None)
        # A local function cannot be pickled without the hook either. A partial has no name, so the adapter
        # keeps its own.
        is_local = patch.verb == "wrap" and "<" in getattr(inspect.unwrap(function), "__qualname__", "")
        if not (is_local or (home is self.owner and name == self.name)):
            function.__module__, function.__qualname__ = patch.module, patch.attribute

    def _repair_aliases(self, previous: Any) -> None:
        """Point each `from module import name` at the new object."""
        home = getattr(self.own, "__module__", None) or ""
        ours = previous is not self.own and adapters.is_adapter(previous)
        defined_here = f"{home}.".startswith(f"{self.owner.__name__}.")
        if not (ours or defined_here):
            return  # the target is itself an alias: the other importers hold the definition, not this name
        # A hook's own code keeps the original that it imported, or it would call itself.
        spared = [layer.patch.value.partition(":")[0] for layer in self.layers]
        packages = {name.partition(".")[0] for name in spared} - {self.owner.__name__.partition(".")[0]}
        modules = list(sys.modules.items())
        if references.is_importing(self.owner.__name__):  # only what it imported can have seen it yet
            modules = list(itertools.dropwhile(lambda item: item[1] is not self.owner, modules))
        for name, module in modules:
            if not issubclass(type(module), ModuleType) or name.startswith(__package__):
                continue
            if not ours and (name in (home, *spared) or name.partition(".")[0] in packages):
                continue
            namespace = object.__getattribute__(module, "__dict__")  # without waking a lazy module
            for key, value in list(namespace.items()):
                # A replacement without an adapter is also bound under its own name, which must not be repointed.
                if value is previous and (ours or previous is self.own or key == self.name):
                    namespace[key] = self.installed


class Slots:
    def __init__(self) -> None:
        self._slots: list[Slot] = []

    def add(self, module: ModuleType, layer: Layer) -> None:
        path, _, name = layer.patch.attribute.rpartition(".")
        owner = references.lookup(module, path) if path else module
        stack = [slot for slot in self._slots if slot.owner is owner and slot.name == name]
        if layer.patch.verb != "wrap":
            for other in (other for slot in stack for other in slot.layers if other.patch.verb != "wrap"):
                raise PatchError(f"the hook {other.hook!r} already owns this attribute")
        if layer.patch.verb != "add":
            references.lookup(module, layer.patch.attribute)
        elif hasattr(owner, name):
            raise PatchError("the attribute already exists: use 'replace' or 'wrap'")
        if layer.patch.verb == "wrap" and not callable(layer.value):
            raise PatchError(f"the wrapper {layer.patch.value} is not callable")
        _check_effect(owner, name, layer.patch.verb)
        slot = next((slot for slot in stack if slot.on_top), None)
        if slot is None:
            slot = Slot(owner, name, own=_held(owner, name), installed=_held(owner, name))
            self._slots.append(slot)
        slot.layers.append(layer)
        try:
            self._rebuild(slot)
        except (AttributeError, TypeError) as error:  # a type written in C, an enum's member, a frozen object
            raise PatchError(f"the target cannot be patched: {error}") from error

    def remove(self, unwanted: Callable[[Layer], bool]) -> None:
        for slot in self._slots[::-1]:
            if gone := list(filter(unwanted, slot.layers)):
                for layer in gone:
                    layer.live = False
                    slot.layers.remove(layer)
                if slot.on_top:
                    self._rebuild(slot)
                if not slot.layers:
                    self._slots.remove(slot)

    def _rebuild(self, slot: Slot) -> None:
        slot.rebuild()
        if inspect.isclass(slot.owner):  # subclasses that inherit the attribute build on this one
            heirs = [s for s in self._slots if s.name == slot.name and s.own is _ABSENT and s.on_top]
            heirs = [s for s in heirs if slot.owner in getattr(s.owner, "__mro__", ())[1:]]
            for heir in sorted(heirs, key=lambda heir: len(heir.owner.__mro__)):
                heir.rebuild()


def _held(owner: Any, name: str) -> Any:
    if not hasattr(owner, "__dict__"):
        raise PatchError(f"this {type(owner).__name__} takes no attributes of its own: patch its class")
    return vars(owner).get(name, _ABSENT)


def _provided(owner: Any, name: str) -> Any:
    """What an instance gets from its class, or a module from its `__getattr__`."""
    held = vars(owner).pop(name, _ABSENT)  # look beneath our own layer
    try:
        return getattr(owner, name, _ABSENT)
    finally:
        if held is not _ABSENT:
            vars(owner)[name] = held


def _check_effect(owner: Any, name: str, verb: str) -> None:
    """Refuse a patch that could be assigned, but that nothing would ever read."""
    if not inspect.isclass(owner):
        if (
            not inspect.ismodule(owner)
            and name.startswith("__")
            and callable(getattr(type(owner), name, None))
        ):
            raise PatchError(f"Python looks {name} up on the class, not on an instance: patch the class")
        return
    if verb == "wrap" and not any(name in vars(base) for base in owner.__mro__):
        raise PatchError(f"{name} belongs to the metaclass {type(owner).__name__}: patch that")
    is_argument = is_dataclass(owner) and any(f.name == name and f.init for f in fields(owner))
    if is_argument or any(name in (getattr(owner, listing, None) or ()) for listing in _FIELD_LISTINGS):
        raise PatchError(
            f"{name} is a field, and its default was copied when the class was made: wrap __init__"
        )
