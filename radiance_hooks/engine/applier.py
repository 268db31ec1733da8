"""Applies each hook's patches as their modules are imported, and takes a hook back when one fails."""

import dataclasses
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from radiance_hooks.engine import adapters, references, scope, untested, versions
from radiance_hooks.engine.errors import HookError, PatchError, describe, locate
from radiance_hooks.engine.events import EventLog
from radiance_hooks.engine.ledger import Ledger
from radiance_hooks.engine.schema import LIFECYCLE, Config, Hook, Patch, Step
from radiance_hooks.engine.slots import Layer, Slots


class _NotYet(Exception):
    """The hook's own code is still being imported."""


def _lost(part: str, cause: str) -> str:
    return f"on this vLLM it leaves out {part}: {cause}"


class Engine:
    def __init__(self, config: Config, log: EventLog) -> None:
        self.config, self.log = config, log
        self.ledgers = {name: Ledger(hook, log) for name, hook in config.hooks.items()}
        self.waiting: dict[str, list[Patch]] = {name: [] for name in config.hooks}
        self.called: set[tuple[str, Patch]] = set()
        self.roles: set[str] = set()  # "engine" and "api", once this process turns out to be vLLM's
        self.version_of = functools.cache(versions.installed)
        # Never held across an import or a hook's code: Python's own module locks would deadlock with it.
        self.lock = threading.RLock()
        self._slots = Slots()
        self._placed: dict[str, list[Patch]] = {name: [] for name in config.hooks}
        self._ran: dict[str, Any] = {}
        self._answers: dict[str, bool] = {}
        self._misfits: untested.Misfits = {}

    def decide(self) -> set[str]:
        """Settle what can be known before any target is imported. Returns the modules to watch."""
        self.log.console.expects_verdict = LIFECYCLE in self.config.hooks
        self.log.console.users_hooks = {
            name for name, hook in self.config.hooks.items() if not scope.is_bundled(hook)
        }
        self._misfits = untested.misfits(self.config, self.version_of("vllm"))
        untested.warn(self.config, self.version_of("vllm"), self._misfits, self.log)
        for name, hook in self.config.hooks.items():
            if hook.enabled is False:
                is_default = hook.decided_by == hook.defined_in and scope.is_bundled(hook)
                self.stand_down(name, f"switched off by {'default' if is_default else hook.decided_by}")
            elif reason := scope.why_unmet(self.config, hook, self.version_of):
                if scope.why_unmet(
                    dataclasses.replace(self.config, untested_vllm=True), hook, self.version_of
                ):
                    self.stand_down(name, reason)
                else:
                    self.stand_down(name, f"{reason}. {untested.REMEDY}", "warning", untested=True)
            elif cause := self._misfits.get(name, {}).get(""):
                self.stand_down(name, f"it does not fit this vLLM: {cause}", "warning", untested=True)
        for ledger in self.in_force():
            for part, cause in self._misfits.get(ledger.hook.name, {}).items():
                ledger.decided(["not", part])
                ledger.report_skip(_lost(part, cause), {"untested": True}, partly=True, level="warning")
            waiting = self.waiting[ledger.hook.name]
            unmet = {patch: self.why_left_out(ledger.hook, patch) for patch in ledger.hook.patch}
            waiting += [patch for patch, reason in unmet.items() if not reason]
            for patch, reason in unmet.items():
                if reason and (waiting or ledger.hook.post_load):  # a variant for another release
                    fields = {"hook": ledger.hook.name, "target": patch.target, "reason": reason}
                    self.log.emit("info", "hook.skipped", **fields, variant=True)
                elif reason:
                    ledger.skipped(reason, target=patch.target)
        return {patch.module for patches in self.waiting.values() for patch in patches}

    def why_left_out(self, hook: Hook, piece: Patch | Step) -> str | None:
        """Why a patch or a step does not apply to what is installed."""
        version_of = scope.versions_for(self.config, hook, self.version_of)
        return self.why_without(hook.name, piece.part) or versions.unmet(piece.requires, version_of)

    def why_without(self, hook: str, part: str) -> str | None:
        cause = self._misfits.get(hook, {}).get(part)
        return cause and _lost(part, cause)

    def in_force(self) -> list[Ledger]:
        return [ledger for ledger in self.ledgers.values() if ledger.off is None]

    def catch_up(self, importing: str | None = None) -> None:
        """Patch the targets that were imported before the engine started, or behind the finder's back."""
        for module in dict.fromkeys(patch.module for patches in self.waiting.values() for patch in patches):
            if module == importing or module not in sys.modules:
                continue
            if self._is_running(module):
                references.after_import(module, functools.partial(self._patch_module, module))
            else:
                self._patch_module(module)
        self._check_modules_exist(importing)

    def module_ran(self, name: str) -> None:
        """A watched module has just run, for the first time or in a reload."""
        module = sys.modules.get(name)
        if module is None:  # a private copy, which nobody can import
            return
        parent, _, child = name.rpartition(".")
        if parent in sys.modules and references.is_importing(name):
            setattr(sys.modules[parent], child, module)  # Python does so next; a hook's code needs it now
        with self.lock:
            self._ran[name] = module
            self._slots.remove(lambda layer: layer.patch.module == name)
            for hook, placed in self._placed.items():
                self.waiting[hook] += [patch for patch in placed if patch.module == name]
                placed[:] = [patch for patch in placed if patch.module != name]
            self.called = {(hook, patch) for hook, patch in self.called if patch.module != name}
        self._patch_module(name)
        if not parent:
            self._check_modules_exist()

    def holds(self, predicate: str | None) -> bool:
        """The answer of a `when`. Each is asked once."""
        if predicate is not None and predicate not in self._answers:
            self._answers[predicate] = bool(self._resolve(predicate)())
        return predicate is None or self._answers[predicate]

    def stand_down(self, name: str, reason: str, level: str = "info", **fields: Any) -> None:
        if self.ledgers[name].off is None:
            self.ledgers[name].report_skip(reason, fields, partly=False, level=level)
            self._withdraw(name, reason)

    def fail(self, name: str, error: Exception, target: str | None) -> None:
        ledger = self.ledgers[name]
        reason, place = describe(error), locate(error)
        reason += f" ({place['file']}, line {place['line']})" if place else ""
        ledger.failed = True
        ledger.failure(reason, target=target, **place)
        try:
            self._withdraw(name, reason)
        except HookError as stop:
            raise stop from error
        if self.config.strict:
            raise HookError(
                f"the hook {name} failed at {target}, and RADIANCE_STRICT is set: {reason}"
            ) from error

    def remove_all(self) -> None:
        with self.lock:
            self._slots.remove(lambda layer: True)
            for patches in (*self.waiting.values(), *self._placed.values()):
                patches.clear()

    def _withdraw(self, name: str, reason: str) -> None:
        ledger = self.ledgers[name]
        if name == LIFECYCLE:
            self.log.console.expects_verdict = False
        with self.lock:
            ledger.withdrawn(reason)
            self.waiting[name].clear()
            self._placed[name].clear()
            self._slots.remove(lambda layer: layer.hook == name)
        if name in self.config.require or (name == LIFECYCLE and self.config.require):
            raise HookError(f"RADIANCE_REQUIRE cannot be met without the hook {name}: {reason}")
        if ledger.in_use:
            raise HookError(f"the hook {name} is already in use and cannot be taken back: {reason}")
        for other in self.in_force():
            if name in other.hook.needs:
                self.stand_down(other.hook.name, f"it needs {name}, which is not in force ({reason})")

    def _is_running(self, module: str) -> bool:
        return references.is_importing(module) and self._ran.get(module) is not sys.modules.get(module)

    def _resolve(self, reference: str) -> Any:
        module = reference.partition(":")[0]
        __import__(module)  # waits for another thread's import, unless that thread waits for us
        if self._is_running(module):
            raise _NotYet(module)
        return references.resolve(reference)

    def _check_modules_exist(self, importing: str | None = None) -> None:
        """A target in a module that does not exist would otherwise wait for ever, in silence."""
        for name, patches in self.waiting.items():
            for patch in list(patches):
                package = patch.module.partition(".")[0]
                if package == importing or package not in sys.modules or patch.module in sys.modules:
                    continue
                if self._is_running(package):  # it may yet extend its `__path__`
                    continue
                # A `when` may exist to rule out just those installations that lack the module.
                if patch.when is None and references.find_spec(patch.module) is None:
                    self.fail(name, PatchError(f"there is no module {patch.module}"), patch.target)
                    break

    def _patch_module(self, module: str) -> None:
        postponed: set[str] = set()
        for name, hook in self.config.hooks.items():
            patches = [patch for patch in self.waiting[name] if patch.module == module]
            if postponed.intersection(hook.after):
                postponed.add(name)
            elif patches:
                try:
                    self._apply(hook, patches)
                except _NotYet as unfinished:
                    postponed.add(name)
                    references.after_import(str(unfinished), functools.partial(self._patch_module, module))

    def _apply(self, hook: Hook, patches: list[Patch]) -> None:
        ledger, waiting = self.ledgers[hook.name], self.waiting[hook.name]
        patch = patches[0]
        try:
            if not self.holds(hook.when):
                self.stand_down(hook.name, f"{hook.when} is false")
                return
            values = {}
            for patch in patches:
                if self.holds(patch.when):
                    values[patch] = self._resolve(patch.value)
            with self.lock:
                patches = [patch for patch in patches if patch in waiting]  # resolving may have re-entered
                for patch in patches:
                    waiting.remove(patch)
                    self._placed[hook.name].append(patch)
                    if patch in values and patch.verb != "call":
                        self._slots.add(sys.modules[patch.module], self._layer(hook, patch, values[patch]))
            for patch in sorted(patches, key=lambda patch: patch.verb == "call"):  # the irreversible last
                if patch in values:
                    self._complete(ledger, patch, values[patch])
                else:
                    ledger.decided(["not", patch.target, patch.value])
                    ledger.skipped(f"{patch.when} is false", partly=True, target=patch.target)
            if not (waiting or ledger.targets or hook.post_load):
                ledger.nothing_applied()
        except (_NotYet, HookError):
            raise
        except Exception as error:
            if ledger.off is None:
                self.fail(hook.name, error, patch.target)

    def _complete(self, ledger: Ledger, patch: Patch, value: Any) -> None:
        if patch.verb == "call" and (ledger.hook.name, patch) not in self.called:
            self.called.add((ledger.hook.name, patch))
            value(sys.modules[patch.module])
            ledger.in_use = True
        ledger.applied(patch.target, verb=patch.verb)
        is_done = patch.verb == "call" or (patch.verb != "wrap" and not adapters.counts_calls(value))
        if is_done and ledger.hook.fires == "on_call":
            ledger.fired_by_applying(patch.target)

    def _layer(self, hook: Hook, patch: Patch, value: Any) -> Layer:
        ledger, fields = self.ledgers[hook.name], {"target": patch.target}

        def count() -> None:
            ledger.fired(patch.target, fields)

        counter: Callable[[], None] | None = count if hook.fires == "on_call" else None
        order = (list(self.config.hooks).index(hook.name), hook.patch.index(patch))
        return Layer(hook.name, patch, value, order, counter)
