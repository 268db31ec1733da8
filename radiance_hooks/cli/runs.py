"""Folds a log's events into runs, their processes, and the state of each hook there."""

import heapq
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field

from radiance_hooks.engine import records, verdict
from radiance_hooks.engine.errors import nearest
from radiance_hooks.engine.overview import Outcome, Overview

_PRECEDENCE = ("waiting", "skipped", "applied", "fired", "failed")
_NOT_YET = ("waiting", "applied")
_MOST_NOTES = 200  # of one kind, for one hook in one process
_MORE = "and more"
# While a Ray cluster starts, each worker has a run of its own, so many may be under way at once.
_ACTIVE_RUNS = 256
_LATEST_RUNS = 8


@dataclass(slots=True)
class HookReport:
    state: str = "waiting"
    applied: list[str] = field(default_factory=list)
    fired: list[str] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    patches: int = 0  # From `hook.summary`, so it includes the patches that a forked process inherited.
    process: str = "worker"  # where the hook is expected to fire
    expected: bool = False  # Whether this is the process that `process` names, where that is not "worker".
    failures: list[str] = field(default_factory=list)  # also those that left only some layers to stock
    why_not_yet: str | None = None  # the one of `reasons` that no longer holds once the hook fires

    def add(self, record: records.Record) -> None:
        event = record["event"].removeprefix("hook.")
        if event == "skipped" and record.get("variant") is True:
            return
        if event == "failed" or (
            event == "skipped" and record.get("level") == "warning" and "layer" in record
        ):
            _note(self.failures, record.get("reason") or "it failed")
        if event == "summary":
            self.patches = record["patches"] if isinstance(record.get("patches"), int) else self.patches
            self.process, self.expected = str(record.get("process", "worker")), record.get("expected") is True
        if event in ("applied", "fired"):
            _note(getattr(self, event), record.get("site") or record.get("target"))
        if event == "summary" and record.get("state") in _NOT_YET:
            self._wait(record.get("reason"))
        is_news = event != "summary" or not self._repeats(str(record.get("reason")))
        if record.get("reason") and event != "fired" and is_news and record.get("unconcerned") is not True:
            keys = ("model", "layers", "file", "line") if "layer" in record else ("model", "layers")
            where = ", ".join(f"{key} {record[key]}" for key in keys if key in record)
            _note(self.reasons, str(record["reason"]) + (f" ({where})" if where else ""))
        if event == "summary" and record.get("state") in _PRECEDENCE:
            self.state = record["state"]
        elif event in _PRECEDENCE and not (event == "failed" and "layer" in record):  # that is one layer only
            self.state = max(self.state, event, key=_PRECEDENCE.index)
        if self.state == "fired":
            self._wait(None)

    def learn(self, state: str, reason: str | None) -> None:
        """Takes the state from `hooks.ready`. For most hooks, a console log has no other event."""
        if state in _PRECEDENCE and self.state != "fired":
            self.state = state
        if not self.reasons and self.state != "fired":
            self._wait(reason if state in _NOT_YET else None)
            _note(self.reasons, reason)

    def _wait(self, reason: object) -> None:
        if self.why_not_yet in self.reasons:
            self.reasons.remove(self.why_not_yet)
        self.why_not_yet = str(reason) if reason else None

    def _repeats(self, reason: str) -> bool:
        """A summary repeats the reasons of earlier events, which a forked process has not logged itself."""
        return all(any(part in noted for noted in self.reasons) for part in reason.split("; "))


@dataclass(slots=True)
class Process:
    host: str
    pid: int
    rank: int | None = None
    dp_rank: int | None = None
    hooks: dict[str, HookReport] = field(default_factory=dict)
    inactive: str | None = None  # why it has no hooks, if it said so

    @property
    def name(self) -> str:
        ranks = "" if self.rank is None else f"rank {self.rank}, "
        ranks += "" if self.dp_rank is None else f"replica {self.dp_rank}, "
        return f"{ranks}pid {self.pid} on {self.host}"


Run = dict[tuple[str, int], Process]


class Folder:
    """Takes a log's events one by one. Of a long log it keeps the runs that may be asked for, and the others' ids."""

    def __init__(self, wanted: str | None = None, keep_all: bool = False) -> None:
        self.runs: dict[str, Run] = {}  # the one that was last heard of comes last
        self.verdicts: dict[str, records.Record] = {}  # each run's latest `hooks.ready`
        self._started: dict[str, str] = {}
        self._forgotten: set[str] = set()
        self._wanted, self._keep_all = wanted, keep_all

    def ids(self) -> list[str]:
        """Every run, in the order in which they started."""
        return sorted(self._started, key=self._started.__getitem__)

    def is_whole(self, run: str) -> bool:
        return run not in self._forgotten

    def add(self, record: records.Record) -> None:
        event, run, moment = record["event"], record["run_id"], record["timestamp"]
        if event == "run.joined" and (earlier := str(record.get("earlier_run_id"))) in self.runs:
            moved, moment = self.runs.pop(earlier), self._started.pop(earlier)
            self._touch(run, moment).update(moved)
        elif event == "hooks.inactive":
            self._process(record).inactive = str(record.get("reason"))
        elif event == "hooks.ready" and _is_a_verdict(record):
            self._add_verdict(record)
        elif event.startswith("hook.") and isinstance(record.get("hook"), str):
            process = self._process(record)
            process.inactive = None  # the program may have installed them since
            process.hooks.setdefault(sys.intern(record["hook"]), HookReport()).add(record)

    def overview(self, run: str) -> Overview:
        """The run's verdict as it stands at the end of the log, which may have no `hooks.ready`."""
        processes = sorted(self.runs[run].values(), key=lambda process: process.rank is None)
        overview = Overview.of(
            [
                {
                    name: Outcome(h.state, "; ".join(h.reasons), h.failures)
                    for name, h in process.hooks.items()
                }
                for process in processes
            ]
        )
        said = self.verdicts.get(run, {}).get("inactive", {})
        overview.inactive |= {name: reason for name, reason in said.items() if name in overview.inactive}
        return overview

    def _add_verdict(self, record: records.Record) -> None:
        said = Overview(record["active"], record["inactive"], record["failed"])
        for entry in record["processes"]:
            process = self._process({"run_id": record["run_id"], "timestamp": record["timestamp"]} | entry)
            implied = [*said.active, *said.failed, *said.inactive] if "rank" in entry else []
            for name, state in ({name: said.usual_state(name) for name in implied} | entry["states"]).items():
                hook = process.hooks.setdefault(sys.intern(name), HookReport())
                hook.learn(str(state), said.failed.get(name) or said.inactive.get(name))
                if not hook.failures:
                    _note(hook.failures, said.failed.get(name))
        self.verdicts[record["run_id"]] = record

    def _process(self, record: records.Record) -> Process:
        run, key = self._touch(record["run_id"], record["timestamp"]), (record["host"], record["pid"])
        process = run.get(key) or run.setdefault(key, Process(*key))
        process.rank = record.get("rank", process.rank)
        process.dp_rank = record.get("dp_rank", process.dp_rank)
        return process

    def _touch(self, run: str, moment: str) -> Run:
        self._started[run] = min(self._started.get(run, moment), moment)
        self.runs[run] = self.runs.pop(run, {})
        if len(self.runs) > _ACTIVE_RUNS + 64 and not self._keep_all:
            latest = heapq.nlargest(_LATEST_RUNS, self.runs, key=self._started.__getitem__)
            for old in set(list(self.runs)[:-_ACTIVE_RUNS]) - {self._wanted, *latest}:
                del self.runs[old]
                self.verdicts.pop(old, None)
                self._forgotten.add(old)
        return self.runs[run]


def collect(events: Iterable[records.Record]) -> dict[str, Run]:
    """Each run's processes, with the runs in the order in which they started."""
    folder = Folder(keep_all=True)
    for record in events:
        folder.add(record)
    return {run: folder.runs[run] for run in folder.ids()}


def shortfalls(processes: list[Process], required: Iterable[str]) -> list[str]:
    known = {name for process in processes for name in process.hooks}

    def shortfall(name: str) -> str | None:
        if name not in known:
            return f"{name} did not fire: this run never mentions it. {nearest(name, known)}"
        seen = [(process, process.hooks.get(name, HookReport())) for process in processes]
        sightings = [
            verdict.Sighting(
                p.name, p.rank is not None, h.state, p.inactive or "; ".join(h.reasons), h.expected
            )
            for p, h in seen
        ]
        return verdict.shortfall(
            name, sightings, next((h.process for _, h in seen if h.process != "worker"), "worker")
        )

    return list(filter(None, map(shortfall, required)))


def _is_a_verdict(record: records.Record) -> bool:
    """A log collector may have flattened or dropped the nested fields."""

    def has(value: object, **kinds: type) -> bool:
        return isinstance(value, dict) and all(isinstance(value.get(k), kind) for k, kind in kinds.items())

    return (
        has(record, active=list, inactive=dict, failed=dict, processes=list)
        and all(isinstance(name, str) for name in record["active"])
        and all(has(entry, host=str, pid=int, states=dict) for entry in record["processes"])
    )


def _note(notes: list[str], note: object) -> None:
    if note and len(notes) <= _MOST_NOTES and str(note) not in notes:
        notes.append(sys.intern(str(note)) if len(notes) < _MOST_NOTES else _MORE)
