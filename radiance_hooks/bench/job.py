"""What is to be measured, and on which arms."""

from collections.abc import Mapping
from dataclasses import dataclass, field

STOCK, HOOKS, FORCED = "stock", "hooks", "all auto hooks on"
SCORED_STEPS = 16  # at most, for each prompt


class BenchError(RuntimeError):
    """An arm cannot be measured."""


class ArgumentError(BenchError):
    """vLLM does not take the arguments."""


@dataclass(frozen=True)
class Job:
    """The same for every arm."""

    model: str
    arguments: tuple[str, ...]  # vLLM's
    batches: tuple[int, ...]
    prefills: tuple[int, ...]
    steps: int
    rounds: int


@dataclass(frozen=True)
class Arm:
    """`variables` are laid over the caller's. A stock arm has no hook, whatever they say."""

    name: str
    stock: bool = False
    variables: Mapping[str, str] = field(default_factory=dict)
    arguments: tuple[str, ...] = ()  # after the job's
    without: str | None = None  # the hook that it ablates. Hooks that build on that one may stand down.
    optional: tuple[str, ...] = ()  # hooks that it switches on just in case
