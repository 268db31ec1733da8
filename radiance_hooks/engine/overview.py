"""The verdict on a whole server: which hooks are active, and why the others are not."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from radiance_hooks.engine.schema import COMPILE_KEY, LIFECYCLE

SUPPORTING = (LIFECYCLE, COMPILE_KEY)  # they serve the other hooks, and change nothing by themselves


class Outcome(NamedTuple):
    """What has become of one hook in one process."""

    state: str
    reason: str | None = None
    failures: Sequence[str] = ()  # also those that left only some layers to stock


@dataclass
class Overview:
    """A hook that failed for some layers or ranks, and fired for others, is both active and failed."""

    active: list[str] = field(default_factory=list)
    inactive: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    pending: list[str] = field(default_factory=list)  # inactive hooks that may yet fire

    @classmethod
    def of(cls, processes: Sequence[Mapping[str, Outcome]]) -> "Overview":
        """Each hook gets the reason of the first process that gives one, so pass the workers first."""
        overview = cls()
        for name in dict.fromkeys(name for hooks in processes for name in hooks):
            outcomes = [hooks[name] for hooks in processes if name in hooks]
            failures = [failure for outcome in outcomes for failure in outcome.failures]
            failures += [outcome.reason or "it failed" for outcome in outcomes if outcome.state == "failed"]
            if failures:
                overview.failed[name] = failures[0]
            if name in SUPPORTING:
                continue
            if any(outcome.state == "fired" for outcome in outcomes):
                overview.active.append(name)
            elif not failures:
                overview.inactive[name] = next((o.reason for o in outcomes if o.reason), "it has not fired")
                if all(outcome.state != "skipped" for outcome in outcomes):
                    overview.pending.append(name)
        overview.active.sort()
        overview.pending.sort()
        return overview

    @property
    def sentence(self) -> str:
        groups = {"Active hooks": self.active, "Not fired yet": self.pending, "Failed": sorted(self.failed)}
        parts = [f"{label}: {', '.join(hooks)}." for label, hooks in groups.items() if hooks]
        if not self.active and not self.pending:
            parts.insert(0, "No hook is active, so this server runs as stock vLLM.")
        return " ".join(parts)

    def usual_state(self, hook: str) -> str | None:
        """The state that the verdict implies for a worker. `hooks.ready` spells out only the others."""
        if hook in self.active:
            return "fired"
        return "failed" if hook in self.failed else "skipped" if hook in self.inactive else None
