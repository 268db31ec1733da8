"""What the arms measured, and what follows from it."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Any

from radiance_hooks.bench.job import STOCK, THROUGHPUT, TUNED, Arm, Job, Stock
from radiance_hooks.testing.server import logprob_gaps

Kernels = list[tuple[str, float, float]]  # name, launches and microseconds
Scores = list[dict[str, Any]]


@dataclass
class Outcome:
    arm: Arm
    refused: str | None = None
    fired: list[str] = field(default_factory=list)
    times: dict[str, list[float]] = field(default_factory=dict)  # milliseconds in each round, by measure
    tokens: dict[str, list[float]] = field(default_factory=dict)  # for each request in a decode step
    memory: int | None = None
    kernels: Kernels = field(default_factory=list)
    scores: Scores = field(default_factory=list)
    shared_scores: Scores = field(default_factory=list)  # of requests that share prefixes
    profiles: dict[str, Kernels] = field(default_factory=dict)  # of further measures
    ready_seconds: list[float] = field(default_factory=list)  # for each time that it was started

    def median(self, measure: str) -> float:
        return statistics.median(self.times[measure])

    def spread(self, measure: str) -> float:
        """From the fastest round to the slowest, as a share of the median."""
        return (max(self.times[measure]) - min(self.times[measure])) / self.median(measure)

    def within_noise(self, other: "Outcome", measure: str) -> bool:
        """Whether the medians differ by no more than the rounds of either arm do."""
        noise = max(arm.spread(measure) * arm.pace(measure) for arm in (self, other))
        return abs(self.pace(measure) - other.pace(measure)) <= noise

    def tokens_per_step(self, measure: str) -> float:
        return statistics.mean(self.tokens.get(measure, [1]))

    def pace(self, measure: str) -> float:
        """The median time. For a decode step it is divided by the tokens accepted, so rejected drafts count."""
        return self.median(measure) / self.tokens_per_step(measure)

    def cost(self) -> float:
        """The geometric mean over the measures."""
        return statistics.geometric_mean(map(self.pace, self.times))


@dataclass
class Results:
    job: Job
    machine: dict[str, str] = field(default_factory=dict)
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    ablated: str | None = None  # the arm from which hooks were taken one by one
    missing: list[str] = field(default_factory=list)  # kernel libraries
    settings: dict[str, Any] = field(default_factory=dict)  # of stock's engine
    complete: bool = False
    tuned_flags: list[str] = field(default_factory=list)

    @property
    def stock(self) -> Outcome:
        """The arm whose scores, memory and launches the others' are compared with: default stock, if it runs."""
        return self.outcomes.get(STOCK) or self.outcomes[TUNED]

    def measured(self) -> list[Outcome]:
        """The arms that have valid times. Empty if there is no stock arm to compare with."""
        valid = [outcome for outcome in self.outcomes.values() if not outcome.refused and outcome.times]
        return valid if valid and valid[0] is self.stock else []

    def compares(self) -> bool:
        """Whether anything has been measured besides the baseline."""
        return any(outcome.arm.name not in (STOCK, TUNED) for outcome in self.measured())

    def baseline(self, measure: str) -> Outcome:
        """The faster of default and tuned stock, since a flag that helps one measure can hurt another."""
        rivals = (
            each for each in self.measured() if each.arm.name in (STOCK, TUNED) and measure in each.times
        )
        return min(rivals, key=lambda outcome: outcome.pace(measure))

    def summary(self, model: str) -> dict[str, Any]:
        """The JSON report. The table and the chart are drawn from this alone."""
        job = self.job
        refused = {name: outcome.refused for name, outcome in self.outcomes.items() if outcome.refused}
        tuned = {
            "asked": job.stock != Stock.DEFAULT,
            "flags": self.tuned_flags,
            "failed": refused.pop(TUNED, None),
        }
        return {
            "format": 1,
            "model": model,
            "vllm_arguments": list(job.arguments),
            "complete": self.complete,
            "machine": self.machine,
            "missing": self.missing,
            "settings": self.settings,
            "rounds": job.rounds,
            "steps": job.steps,
            "profiled_batch": job.batches[0] if job.batches else None,
            "http": job.http,
            "trace": job.trace
            and {"name": job.trace.name, "answers": len(job.trace.answers), "longest": job.trace.longest},
            "rank_of": job.rank_of,
            "skewed": job.skewed,
            "context": job.context,
            "sampling": {
                "decode": dict(job.samplings) if job.batches else {},
                "load": dict(job.load_samplings) if job.clients else {},
            },
            "tuned_stock": tuned,
            "arms": {outcome.arm.name: self._arm(outcome) for outcome in self.measured()},
            "refused": refused,
            "shares": {o.arm.without: self._shares(o) for o in self.measured() if o.arm.without},
        }

    def _arm(self, outcome: Outcome) -> dict[str, Any]:
        stock = self.stock
        return {
            "fired": outcome.fired,
            "vllm_arguments": self.tuned_flags if outcome.arm.tuned else list(outcome.arm.arguments),
            "ready_seconds": outcome.ready_seconds,
            "times": {name: self._time(name, outcome) for name in outcome.times if name in stock.times},
            "memory_mib": outcome.memory and outcome.memory / 2**20,
            "launches_per_step": sum(launches for _, launches, _ in outcome.kernels) or None,
            "logprob_gap": None if outcome is stock else _gap(outcome.scores, stock.scores),
            "shared_prefixes": _shared_prefixes(outcome, stock) if outcome.shared_scores else None,
            "kernels": _kernel_rows(outcome.kernels),
            "profiles": {measure: _kernel_rows(kernels) for measure, kernels in outcome.profiles.items()},
        }

    def _time(self, measure: str, outcome: Outcome) -> dict[str, Any]:
        baseline, default = self.baseline(measure), self.outcomes.get(STOCK)
        time = {
            "median_ms": outcome.median(measure),
            "baseline": baseline.arm.name,
            **_against(baseline, outcome, measure),
            "against_default": default and _against(default, outcome, measure),
            "spread": outcome.spread(measure),
            "rounds_ms": outcome.times[measure],
            "tokens_per_step": outcome.tokens_per_step(measure),
        }
        job = self.job
        batches = {job.decode_measure(batch, each): batch for batch in job.batches for each in job.samplings}
        if measure.startswith(THROUGHPUT) or (measure in batches and self.settings.get("drafts")):
            time["tokens_per_second"] = 1e3 * batches.get(measure, 1) / outcome.pace(measure)
        return time

    def _shares(self, without: Outcome) -> dict[str, dict[str, float | None]]:
        """The time that the hook saves in each measure, and its share of the gain unless that is within noise."""
        stock, whole = self.stock, self.outcomes[str(self.ablated)]
        shares: dict[str, dict[str, float | None]] = {}
        for measure in () if whole.refused else filter(without.times.__contains__, whole.times):
            saved, gain = (other.median(measure) - whole.median(measure) for other in (without, stock))
            clear = gain > 0 and not whole.within_noise(stock, measure)
            shares[measure] = {"saved_ms": saved, "share": saved / gain if clear else None}
        return shares


def has_nan(scores: Scores) -> bool:
    positions = (position for score in scores for position in (*score["prompt"], *score["decode"]))
    return any(math.isnan(value) for position in positions for value in position.values())


def _against(stock: Outcome, outcome: Outcome, measure: str) -> dict[str, Any]:
    return {
        "speed_up": stock.pace(measure) / outcome.pace(measure),
        "within_noise": outcome is not stock and outcome.within_noise(stock, measure),
    }


def _shared_prefixes(outcome: Outcome, stock: Outcome) -> dict[str, Any]:
    scores = outcome.shared_scores
    return {
        "prompt_tokens": sum(score["prompt_tokens"] for score in scores),
        "cached_tokens": sum(score["cached_tokens"] for score in scores),
        "logprob_gap": None if outcome is stock else _gap(scores, stock.shared_scores),
    }


def _kernel_rows(kernels: Kernels) -> list[dict[str, Any]]:
    return [dict(zip(("name", "launches", "us"), row, strict=True)) for row in kernels]


def _gap(ours: Scores, stock: Scores) -> dict[str, float] | None:
    """The gap between two arms' log-probabilities, or None until both are scored."""
    if not ours or not stock:
        return None
    gaps = [gap for gap in logprob_gaps(ours, stock) if math.isfinite(gap)]
    return {"mean": statistics.mean(gaps), "largest": max(gaps), "count": len(gaps)}
