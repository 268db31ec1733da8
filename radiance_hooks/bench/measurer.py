"""What an arm measures in the same way, whether it drives an engine itself or is a server's client."""

import abc
import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

from radiance_hooks.bench import traffic
from radiance_hooks.bench.job import BenchError, Job
from radiance_hooks.bench.sampling import Sampling

Timeline = list[float]  # seconds: when a request was sent, and then when each of its outputs came

_TEXTS = (
    "A river finds its way to the sea by always taking the lowest path, and over many thousands of years it",
    "def merge(left, right):\n    result = []\n    while left and right:\n        if left[0] <= right[0]:\n",
    "To bake a simple loaf of bread you need flour, water, salt and yeast. First, weigh the flour, and then",
    "Question: a train covers 180 km in two hours. How far does it go in five? Answer: let us work it out.",
)
_WARM_UP_OUTPUT = 12  # tokens. One client's steps have the same sizes however long its answers are.


class Measurer(abc.ABC):
    _job: Job

    def _begin(self) -> None:
        """Call this as soon as the engine is up."""
        self._ready_at = time.monotonic()
        self._most_tokens = self.settings()["max_model_len"]
        self._words, self._reads_text = self._ask_workers("vocabulary")[0]
        if self._job.skewed:
            self._ask_workers("skew_routing")
        self._ask_workers("forget_loading")
        self._warm_up()

    def _warm_up(self) -> None:
        """With the lengths that will be timed, so that nothing compiles then."""
        for clients, sampling in itertools.product(self._job.clients, self._job.load_samplings):
            lengths = traffic.mixed_lengths(clients, self._most_tokens)
            if clients == 1:
                lengths = [each._replace(output=min(each.output, _WARM_UP_OUTPUT)) for each in lengths]
            self._run(clients, lengths, sampling)

    def ready_at(self) -> float:
        """On the monotonic clock, which all processes share."""
        return self._ready_at

    def machine(self) -> dict[str, str]:
        return self._ask_workers("machine")[0]

    def missing(self) -> list[str]:
        return self._ask_workers("missing")[0]

    def settings(self) -> dict[str, Any]:
        return self._ask_workers("settings")[0]

    def memory(self) -> tuple[int, int] | None:
        """That of the fullest worker, or None without a card."""
        return max(filter(None, self._ask_workers("memory")), default=None)

    def load(self, clients: int, sampling: Sampling) -> tuple[float, ...]:
        """Milliseconds: for each token generated, to the median first token, and the 99th-percentile gap."""
        lengths = traffic.mixed_lengths(clients, self._most_tokens)
        return figures(self._run(clients, lengths, sampling), sum(output for _, output in lengths))

    def _texts(self, encode: Callable[[str], list[int]]) -> list[list[int]]:
        if self._reads_text:
            return list(map(encode, _TEXTS))
        # One rank embeds other ranks' tokens as zeros, and behind those the norms blow up every rounding error.
        places, words = range(traffic.PROMPT_TOKENS), self._words // (self._job.rank_of or 1)
        return [[(7919 * (seed + 4 * at)) % words for at in places] for seed in range(len(_TEXTS))]

    @contextlib.contextmanager
    def _rejecting_fixed_drafts(self) -> Iterator[None]:
        """A fixed acceptance takes whatever was drafted, so two arms would soon score different contexts."""
        is_fixed = self.settings()["fixed_acceptance"] is not None
        if is_fixed and not any(self._ask_workers("accept_fixed_drafts", False)):
            raise BenchError("its fixed acceptance cannot be switched off for the log-probabilities")
        yield
        if is_fixed:
            self._ask_workers("accept_fixed_drafts", True)

    @abc.abstractmethod
    def _run(self, clients: int, lengths: list[traffic.Lengths], sampling: Sampling) -> list[Timeline]:
        """Each client sends its next request when its last has finished. The last of `lengths` goes first."""

    @abc.abstractmethod
    def _ask_workers(self, probe: str, *arguments: object) -> list[Any]:
        """Each worker's answer to a function of `probes`."""


def figures(timelines: list[Timeline], tokens: int) -> tuple[float, float, float]:
    """The three figures that `Measurer.load` returns."""
    elapsed = max(timeline[-1] for timeline in timelines) - min(timeline[0] for timeline in timelines)
    first_token = statistics.median(timeline[1] - timeline[0] for timeline in timelines)
    gaps = [after - before for timeline in timelines for before, after in itertools.pairwise(timeline[1:])]
    if len(gaps) < 2:
        raise BenchError("its answers came in one piece each, so there is no gap to measure")
    slow_gap = statistics.quantiles(gaps, n=100, method="inclusive")[-1]
    return 1e3 * elapsed / tokens, 1e3 * first_token, 1e3 * slow_gap
