"""The one rule behind `RADIANCE_REQUIRE` and `report --require`."""

from collections.abc import Sequence
from typing import NamedTuple


class Sighting(NamedTuple):
    """One hook's state in one process."""

    process: str
    is_worker: bool
    state: str
    reason: str | None
    is_its_process: bool = False  # for a hook of the engine or the API process: this is that process


def shortfall(hook: str, sightings: Sequence[Sighting], process: str = "worker") -> str | None:
    """Why the hook has not fired in every worker where it applies, or None if it has.

    A worker that skipped it with a reason, such as a pipeline stage without that layer, is excused as long
    as it fired elsewhere. A hook that fired outside the workers alone is one for the scheduler or front end.
    With another `process`, it must have fired in each process of that kind, or for "any" in one at all.
    """
    workers = [sighting for sighting in sightings if sighting.is_worker]
    its_own = [sighting for sighting in sightings if sighting.is_its_process]
    if process in ("engine", "api") and its_own:
        culprits = [sighting for sighting in its_own if sighting.state != "fired"]
    elif not any(sighting.state == "fired" for sighting in sightings):
        culprits = workers if workers and process == "worker" else list(sightings)
    elif process != "worker":
        culprits = []
    elif any(worker.state == "fired" for worker in workers):
        culprits = [worker for worker in workers if worker.state not in ("fired", "skipped")]
    else:
        culprits = [worker for worker in workers if worker.state == "failed"]
    if not sightings:
        return f"{hook} did not fire: no process mentions it"
    details = [f"{c.process}: {c.state}" + (f" ({c.reason})" if c.reason else "") for c in culprits]
    return f"{hook} did not fire in " + "; ".join(details) if details else None
