"""The order in which post-load steps run: by phase, then by hook, then as written."""

import collections
from collections.abc import Mapping

from radiance_hooks.engine.schema import PHASES, Hook, Step

# A phase's index, and whether the step comes behind all the steps that name that phase.
Place = tuple[int, bool]


def schedule(hooks: Mapping[str, Hook]) -> list[tuple[str, list[Step]]]:
    """Each hook's name with the steps that it runs in one go. A hook appears once for each of its phases."""
    earlier: dict[str, set[str]] = {}
    for name, hook in hooks.items():  # `after` names only hooks that come earlier in this order
        earlier[name] = set(hook.after).union(*(earlier[other] for other in hook.after))
    turns: dict[tuple[Place, int, str], list[Step]] = collections.defaultdict(list)
    for position, (name, hook) in enumerate(hooks.items()):
        followers = [other for other in hooks.values() if name in earlier[other.name]]
        default = _default_place([hooks[other] for other in earlier[name]], followers)
        for step in hook.post_load:
            place = default if step.phase is None else (PHASES.index(step.phase), False)
            turns[place, position, name].append(step)
    return [(name, steps) for (_, _, name), steps in sorted(turns.items())]


def _default_place(leaders: list[Hook], followers: list[Hook]) -> Place:
    """Where a step without a phase runs: after `fuse`, or after `merge` if its hook has an `after`.

    It runs later if its `leaders` do, but always before its `followers`.
    """
    phase = max([PHASES.index("merge" if leaders else "fuse"), *_phases(leaders)])
    return min([(phase, True), *((later, False) for later in _phases(followers))])


def _phases(hooks: list[Hook]) -> list[int]:
    return [PHASES.index(step.phase) for hook in hooks for step in hook.post_load if step.phase]
