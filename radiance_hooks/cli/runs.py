"""Folds a log's events into runs, their processes, and the state of each hook there."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from radiance_hooks.engine import records, verdict
from radiance_hooks.engine.errors import nearest

_PRECEDENCE = ("waiting", "skipped", "applied", "fired", "failed")


@dataclass
class HookReport:
    state: str = "waiting"
    applied: list[str] = field(default_factory=list)
    fired: list[str] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    patches: int = 0  # by its summary, so with those that a forked process inherited

    def add(self, record: records.Record) -> None:
        event = record["event"].removeprefix("hook.")
        if record.get("variant"):
            return
        if isinstance(record.get("patches"), int):
            self.patches = record["patches"]
        if event in ("applied", "fired"):
            _note(getattr(self, event), record.get("site") or record.get("target"))
        if record.get("reason") and not (event == "summary" and self._repeats(str(record["reason"]))):
            where = ", ".join(f"{key} {record[key]}" for key in ("model", "layers") if key in record)
            _note(self.reasons, str(record["reason"]) + (f" ({where})" if where else ""))
        if event == "summary" and record.get("state") in _PRECEDENCE:
            self.state = record["state"]
        elif event in _PRECEDENCE and not (event == "failed" and "layer" in record):  # that is one layer only
            self.state = max(self.state, event, key=_PRECEDENCE.index)

    def _repeats(self, reason: str) -> bool:
        """A summary joins the reasons of earlier events, which a forked process has not logged itself."""
        return all(any(part in noted for noted in self.reasons) for part in reason.split("; "))


@dataclass
class Process:
    host: str
    pid: int
    rank: int | None = None
    dp_rank: int | None = None
    hooks: dict[str, HookReport] = field(default_factory=dict)

    @property
    def name(self) -> str:
        ranks = "" if self.rank is None else f"rank {self.rank}, "
        ranks += "" if self.dp_rank is None else f"replica {self.dp_rank}, "
        return f"{ranks}pid {self.pid} on {self.host}"


Run = dict[tuple[str, int], Process]


def collect(events: Iterable[records.Record]) -> dict[str, Run]:
    """Each run's processes, with the runs in the order in which they started."""
    runs: dict[str, Run] = {}
    started: dict[str, str] = {}
    for record in events:
        if record["event"] == "run.joined" and (earlier := str(record.get("earlier_run_id"))) in runs:
            moved = runs.pop(earlier)
            runs.setdefault(record["run_id"], {}).update(moved)
            started.setdefault(record["run_id"], started[earlier])
        elif record["event"].startswith("hook.") and isinstance(record.get("hook"), str):
            run, key = record["run_id"], (record["host"], record["pid"])
            moment: str = record["timestamp"]
            started[run] = min(started.get(run, moment), moment)
            process = runs.setdefault(run, {}).setdefault(key, Process(*key))
            process.rank = record.get("rank", process.rank)
            process.dp_rank = record.get("dp_rank", process.dp_rank)
            process.hooks.setdefault(record["hook"], HookReport()).add(record)
    return {run: runs[run] for run in sorted(runs, key=started.__getitem__)}


def shortfalls(processes: list[Process], required: Iterable[str]) -> list[str]:
    known = {name for process in processes for name in process.hooks}

    def shortfall(name: str) -> str | None:
        if name not in known:
            return f"{name} did not fire: this run never mentions it. {nearest(name, known)}"
        seen = [(process, process.hooks.get(name, HookReport())) for process in processes]
        sightings = [
            verdict.Sighting(p.name, p.rank is not None, h.state, "; ".join(h.reasons)) for p, h in seen
        ]
        return verdict.shortfall(name, sightings)

    return list(filter(None, map(shortfall, required)))


def _note(notes: list[str], note: object) -> None:
    if note and str(note) not in notes:
        notes.append(str(note))
