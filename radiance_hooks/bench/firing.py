"""Whether an arm ran what it claims to have run."""

from collections.abc import Mapping, Sequence
from typing import Any

from radiance_hooks.bench.job import Arm
from radiance_hooks.engine import verdict
from radiance_hooks.engine.schema import COMPILE_KEY, LIFECYCLE

Statuses = Sequence[Mapping[str, Mapping[str, Any]]]  # by process, the driver first, and then by hook
UNTIMED = (LIFECYCLE, COMPILE_KEY, "csf_scales", "ple_table")  # they do nothing in a step
NONE_FIRED = "no hook fired"


def fired(statuses: Statuses) -> list[str]:
    names = (name for process in statuses for name, hook in process.items() if hook["state"] == "fired")
    return [name for name in dict.fromkeys(names) if name not in UNTIMED]


def refusal(arm: Arm, statuses: Statuses) -> str | None:
    """Why the arm is invalid. A hook that is on must fire, and an "auto" one must fire or say why not."""
    active = fired(statuses)
    if arm.stock or arm.without in active:
        return f"{', '.join(active)} fired in it" if active else None
    problems, reasons = [], []
    for name in (name for name in statuses[0] if name not in UNTIMED and statuses[0][name]["enabled"]):
        sightings = [
            verdict.Sighting(
                f"worker {at - 1}" if at else "the driver", at > 0, hook["state"], hook["reason"]
            )
            for at, hook in enumerate(process[name] for process in statuses)
        ]
        optional = arm.without or statuses[0][name]["enabled"] == "auto" or name in arm.optional
        if optional and {sighting.state for sighting in sightings[1:]} == {"skipped"}:
            reasons.append(f"\n  {name}: {sightings[1].reason}")
        elif problem := verdict.shortfall(name, sightings):
            problems.append(problem)
    if not problems and not active and not arm.without:
        return NONE_FIRED + "".join(reasons)
    return "; ".join(problems) or None
