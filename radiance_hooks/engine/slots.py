"""Patched attributes. Each is rebuilt from its original whenever a layer comes or goes."""

import inspect
import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import wrapt

from radiance_hooks.engine import adapters, references
from radiance_hooks.engine.errors import PatchError
from radiance_hooks.engine.schema import Patch

_ABSENT: Any = object()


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
        value = _inherited(self.owner, self.name) if self.own is _ABSENT else self.own
        for layer in sorted(self.layers, key=lambda layer: (layer.patch.verb == "wrap", layer.order)):
            if layer.patch.verb != "wrap":
                value = adapters.substitute(value, layer.value, layer.enter())
            elif value is not _ABSENT:  # absent again if the hook that added it was taken back
                value = adapters.wrapped(value, layer.value, layer.enter(), inspect.isclass(self.owner))
        value = value if self.layers else self.own
        if value is not _ABSENT:
            wrapt.apply_patch(self.owner, self.name, value)
        elif self.installed is not _ABSENT:
            delattr(self.owner, self.name)
        previous, self.installed = self.installed, value
        if isinstance(self.owner, ModuleType) and callable(previous) and value is not _ABSENT:
            self._repair_aliases(previous)

    def _repair_aliases(self, previous: Any) -> None:
        """Point each `from module import name` at the new object."""
        home = getattr(self.own, "__module__", None) or ""
        ours = previous is not self.own and adapters.counts_calls(previous)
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
            if not issubclass(type(module), ModuleType):
                continue
            if not ours and (name in (home, *spared) or name.partition(".")[0] in packages):
                continue
            namespace = object.__getattribute__(module, "__dict__")  # without waking a lazy module
            for key, value in list(namespace.items()):
                # A replacement that went in as it is was there under its own name before.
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
        slot = next((slot for slot in stack if slot.on_top), None)
        if slot is None:
            slot = Slot(owner, name, own=_held(owner, name), installed=_held(owner, name))
            self._slots.append(slot)
        slot.layers.append(layer)
        self._rebuild(slot)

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
    return vars(owner).get(name, _ABSENT)


def _inherited(owner: Any, name: str) -> Any:
    if inspect.isclass(owner):
        return next((vars(base)[name] for base in owner.__mro__[1:] if name in vars(base)), _ABSENT)
    held = vars(owner).pop(name, _ABSENT)  # look beneath our own layer
    try:
        return getattr(owner, name, _ABSENT)
    finally:
        if held is not _ABSENT:
            vars(owner)[name] = held
