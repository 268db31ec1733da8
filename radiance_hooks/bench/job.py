"""What is to be measured, and on which arms."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

from radiance_hooks.bench.sampling import QWEN, Sampling
from radiance_hooks.bench.traces import Trace
from radiance_hooks.bench.traffic import PROMPT_TOKENS

STOCK, TUNED, HOOKS, FORCED = "stock", "tuned stock", "hooks", "all auto hooks on"
THROUGHPUT = "tokens a second"  # it is kept as milliseconds a token, so that less is better in every measure
SCORED_STEPS = 16  # at most, for each prompt
LOAD_ROUNDS = 3  # at most, since a round of the load takes as long as all other measures together


class Stock(enum.StrEnum):
    """Which stock arms run."""

    DEFAULT = "default"
    TUNED = "tuned"
    BOTH = "both"


def prefill_measure(tokens: int) -> str:
    return f"prefill, {tokens} tokens"


def load_measures(clients: int) -> tuple[str, ...]:
    """In the order of `Measurer.load`."""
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
    # Decode steps are timed with each of these settings, and prefills with the first.
    samplings: tuple[Sampling, ...] = (QWEN,)
    load_samplings: tuple[Sampling, ...] = (QWEN,)
    context: int = PROMPT_TOKENS  # tokens in the prompt of a request whose decode steps are timed
    # Tokens accepted in a step with drafts. None means the usual figure, and 0 leaves it to the model.
    acceptance: float | None = None
    stock: Stock = Stock.DEFAULT
    http: bool = False  # Measure through an HTTP server. Only the loads run then.
    rank_of: int | None = None  # Run only one rank out of this many, without collectives.
    skewed: bool = False  # Random weights route to some experts more often than to others.
    trace: Trace | None = None  # Recorded conversations, which replace all other loads.

    def decode_measure(self, batch: int, sampling: Sampling) -> str:
        return f"decode step, batch {batch}{_suffix(sampling, self.samplings)}"

    def load_measures(self, clients: int, sampling: Sampling) -> list[str]:
        names = load_measures(clients)
        if self.trace:
            names = (names[0].replace(",", " of one request on the trace,"),)
        return [name + _suffix(sampling, self.load_samplings) for name in names]


def _suffix(sampling: Sampling, among: tuple[Sampling, ...]) -> str:
    return f", {sampling.name}" if len(among) > 1 else ""


@dataclass(frozen=True)
class Arm:
    """`variables` are laid over the caller's. A stock arm has no hook, whatever they say."""

    name: str
    stock: bool = False
    variables: Mapping[str, str] = field(default_factory=dict)
    arguments: tuple[str, ...] = ()  # after the job's
    without: str | None = None  # the hook that it ablates. Hooks that build on that one may be skipped.
    optional: tuple[str, ...] = ()  # hooks that it switches on just in case
    tuned: bool = False  # whether it has the flags that `tuning` chooses
