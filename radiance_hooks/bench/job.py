"""What is to be measured, and on which arms."""

from collections.abc import Mapping
from dataclasses import dataclass, field

STOCK, HOOKS, FORCED = "stock", "hooks", "all auto hooks on"
THROUGHPUT = "tokens a second"  # it is kept as milliseconds a token, so that less is better in every measure
SCORED_STEPS = 16  # at most, for each prompt
LOAD_ROUNDS = 3  # at most, since a round of the load takes as long as all other measures together


def decode_measure(batch: int) -> str:
    return f"decode step, batch {batch}"


def prefill_measure(tokens: int) -> str:
    return f"prefill, {tokens} tokens"


def load_measures(clients: int) -> tuple[str, ...]:
    """In the order of `Engine.load`."""
    names = THROUGHPUT, "time to first token", "99th-percentile gap"
    return tuple(f"{name}, {clients} client{'s' * (clients > 1)}" for name in names)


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
    clients: tuple[int, ...] = ()  # for each load
    profile: bool = False  # whether to list the kernels of the largest batch and the longest prefill too


@dataclass(frozen=True)
class Arm:
    """`variables` are laid over the caller's. A stock arm has no hook, whatever they say."""

    name: str
    stock: bool = False
    variables: Mapping[str, str] = field(default_factory=dict)
    arguments: tuple[str, ...] = ()  # after the job's
    without: str | None = None  # the hook that it ablates. Hooks that build on that one may be skipped.
    optional: tuple[str, ...] = ()  # hooks that it switches on just in case
