"""What has become of each hook in this process. Every change is announced as an event, once."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from radiance_hooks.engine import board, records
from radiance_hooks.engine.errors import Unconcerned
from radiance_hooks.engine.events import EventLog
from radiance_hooks.engine.schema import Enabled, Hook

Firing = dict[str, Any]  # the fields of one hook.fired
_recordings: list[dict[tuple[str, str], Firing]] = []
_rehearsals: list[None] = []


@dataclass(frozen=True)
class HookStatus:
    """`state` is waiting (no target imported yet), applied, fired, skipped or failed."""

    name: str
    enabled: Enabled
    state: str
    reason: str | None
    targets: tuple[str, ...]
    calls: dict[str, int]


class Ledger:
    def __init__(self, hook: Hook, log: EventLog) -> None:
        self.hook = hook
        self.off: str | None = None  # why the whole hook is out of force
        self.failed = False
        self.failures: list[str] = []  # also those that left only some layers to stock
        self.targets: list[str] = []
        self.calls: dict[str, int] = {}
        # Targets that fire by being applied. They count as fired in a forked child too.
        self.done: set[str] = set()
        self.in_use = False  # it has done something that cannot be taken back
        self.layers_changed = 0
        self.layers: dict[str, set[str]] = {}  # their names, in the target and in the draft model
        self.outcomes: list[Any] = []  # decisions made at run time, for the compile key
        self._log = log
        self._declined: str | None = None
        self._partly_declined: dict[str, tuple[bool, ...]] = {}  # each reason, and how much it explains
        self._said: set[str] = set()

    def applied(self, target: str, **fields: Any) -> None:
        if target not in self.targets:
            self.targets.append(target)
        self._log.emit("info", "hook.applied", hook=self.hook.name, target=target, **fields)

    def fired(self, key: str, fields: Firing, *, lasting: bool = True) -> None:
        """Count a piece of work. It runs on every call of a wrapper, so the common path is short.

        After `lasting` work, the hook cannot be taken back.
        """
        if _rehearsals:
            return
        if lasting:
            self.in_use = True
        count = self.calls[key] = self.calls.get(key, 0) + 1
        if _recordings:
            _recordings[-1][self.hook.name, key] = records.plain(fields)
        if count == 1:
            self._log.emit("info", "hook.fired", **{**fields, "hook": self.hook.name})
            self._post()

    def fired_by_applying(self, target: str) -> None:
        """For a patch that has no calls to count."""
        self.done.add(target)
        self.fired(target, {"target": target}, lasting=False)

    def changed(self, step: str, model: str, layers: list[str]) -> None:
        """A post-load step has changed these layers of the target or the draft model."""
        self.in_use = True
        self.layers_changed += len(layers)
        self.layers.setdefault(model, set()).update(layers)
        self.decided([model, step, layers])
        self.applied(step, verb="post_load", model=model, layers=len(layers))
        if self.hook.fires == "on_call":
            self.fired(step, {"target": step})

    def idle(self, layers: int) -> None:
        """Stops counting this many changed layers, which have turned out to have nothing to do."""
        self.layers_changed = max(0, self.layers_changed - layers)

    def decided(self, outcome: list[Any]) -> None:
        """Enter a decision that shapes a compiled graph into the compile key. It must be JSON values."""
        self.outcomes.append(outcome)

    def has_decided(self, outcome: list[Any]) -> bool:
        return outcome in self.outcomes

    def skipped(self, reason: str, *, partly: bool = False, **fields: Any) -> None:
        self.report_skip(reason, fields, partly)

    def left_to_stock(self, reason: str, **fields: Any) -> None:
        """Some layers qualify, but their kernel cannot be used. Unlike other skips, this is a warning."""
        if "layer" in fields:
            self.failures.append(reason)
        self.report_skip(reason, fields, partly=True, level="warning")

    def report_skip(self, reason: str, fields: dict[str, Any], partly: bool, level: str = "info") -> None:
        # The subclass must not reach `status`, because vLLM's encoder stops the engine on a type that it does not know.
        is_unconcerned, reason = isinstance(reason, Unconcerned), str(reason)
        if partly:
            weight = not is_unconcerned, level != "info", fields.get("model") != "draft"
            self._partly_declined[reason] = max(weight, self._partly_declined.get(reason, ()))
        else:
            self._declined = reason
        if (said := repr((reason, records.plain(fields)))) not in self._said:
            self._said.add(said)
            ours = {
                "hook": self.hook.name,
                "reason": reason,
                "unconcerned": is_unconcerned or None,
            }
            self._log.emit(level, "hook.skipped", **(ours | fields | ours))
            self._post()

    def nothing_applied(self) -> None:
        """Every part was skipped, so the whole hook is. It gets the first of the most informative reasons."""
        reasons = self._partly_declined
        self._declined = max(reasons, key=reasons.__getitem__, default=self._declined)

    def failure(self, reason: str, **fields: Any) -> None:
        self.failures.append(reason)
        self._log.emit("error", "hook.failed", hook=self.hook.name, reason=reason, **fields)
        self._post()

    def withdrawn(self, reason: str) -> None:
        self.off = reason
        self.targets.clear()
        self._post()

    def _post(self) -> None:
        """Posts the state for /metrics. States up to the end of warm-up reach it through the driver instead."""
        if board.is_open():
            board.post("outcomes", self.hook.name, [self.status().state, None, self.failures[:1]])

    def forked(self) -> None:
        """A child process has done none of its parent's work."""
        self.calls = {key: count for key, count in self.calls.items() if key in self.done}

    @property
    def partial_reasons(self) -> list[str]:
        """Why some of its layers or patches stay stock."""
        return [reason for reason, (is_concerned, *_) in self._partly_declined.items() if is_concerned]

    def status(self) -> HookStatus:
        if self.off is not None:
            state, reason = "failed" if self.failed else "skipped", self.off
        elif self.calls:
            state, reason = "fired", None
        elif self._declined is not None and not self.layers_changed:
            state, reason = "skipped", self._declined
        else:
            state, reason = "applied" if self.targets else "waiting", None
        return HookStatus(
            self.hook.name, self.hook.enabled, state, reason, tuple(self.targets), dict(self.calls)
        )


@contextlib.contextmanager
def rehearsal() -> Iterator[None]:
    """What runs inside the block only tries a layer out, and is no proof that a hook serves."""
    _rehearsals.append(None)
    try:
        yield
    finally:
        _rehearsals.pop()


@contextlib.contextmanager
def recording() -> Iterator[dict[tuple[str, str], Firing]]:
    """Collect what fires inside the block, by hook and key."""
    firings: dict[tuple[str, str], Firing] = {}
    _recordings.append(firings)
    try:
        yield firings
    finally:
        _recordings.pop()
