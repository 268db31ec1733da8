"""Which arms run when.

Arms that fit on the card together take turns round by round, so that drift in its clocks falls on all alike.
Stock is in every such group. Where only one fits, stock runs before the others and again after them.
Tuned stock is one of the others, unless it is the only stock arm.
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from radiance_hooks.bench import firing
from radiance_hooks.bench.job import (
    FORCED,
    HOOKS,
    LOAD_ROUNDS,
    STOCK,
    TUNED,
    ArgumentError,
    Arm,
    BenchError,
    Job,
    Stock,
    prefill_measure,
)
from radiance_hooks.bench.process import ArmProcess
from radiance_hooks.bench.results import Outcome, Results, has_nan
from radiance_hooks.bench.sampling import Sampling
from radiance_hooks.engine import records
from radiance_hooks.engine.schema import Config
from radiance_hooks.toolkit.graphs import SPARE_MEMORY

_HEADROOM, _CONTEXT = 1.1, 2**31  # an arm takes this much of stock's peak, and these bytes outside torch
_DEFAULT, _TUNED = Arm(STOCK, stock=True), Arm(TUNED, stock=True, tuned=True)


class Session:
    """A context manager. `together` is the most arms on the card at once; None finds that out from stock.

    `save` gets the results so far whenever they have grown.
    """

    def __init__(
        self,
        job: Job,
        logs: Path,
        together: int | None,
        announce: Callable[[str], None],
        save: Callable[[Results], None] = lambda results: None,
    ) -> None:
        self._save = save
        self.results = Results(job)
        self._job, self._logs, self._together, self._announce = job, logs, together, announce
        self._running: dict[str, ArmProcess] = {}
        self._unchecked: set[str] = set()  # running arms that may not be up yet
        self._spare = 0.0  # bytes that stay free, or prefill_graphs would add no graphs
        self._crowded_out = False  # whether tuned stock ran out of memory beside other arms
        self._offers: list[str] = []  # why hooks were skipped in the arm `hooks`

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop(list(self._running))

    def compare(self, arms: Sequence[Arm]) -> None:
        """Measure these beside stock."""
        if not self.results.outcomes:
            arms = [*self._choose_stock(), *arms]
        stock = self.results.stock
        self.results.outcomes |= {arm.name: Outcome(arm) for arm in arms}
        if self._together is None:
            self._together = self._count_room(_TUNED in arms)
        arms = [arm for arm in arms if not self.results.outcomes[arm.name].refused]
        if self._together == 1:
            groups = [[stock.arm]] * (not stock.times) + [[arm] for arm in arms]
        else:
            size = self._together - 1
            groups = [[stock.arm, *arms[at : at + size]] for at in range(0, len(arms), size)]
        for group in groups:
            self._measure(group)
        if self._crowded_out:
            self._crowded_out, self.results.outcomes[TUNED] = False, Outcome(_TUNED)
            self._measure([_TUNED])

    def try_forcing(self, config: Config) -> None:
        """Add an arm with every "auto" hook on, if one was skipped only because it is not measured here."""
        auto = [hook for hook in config.hooks.values() if hook.enabled == "auto"]
        if any(f"{hook.variable}=1" in reason for hook in auto for reason in self._offers):
            variables = {hook.variable: "1" for hook in auto}
            self.compare([Arm(FORCED, variables=variables, optional=tuple(hook.name for hook in auto))])

    def ablate(self, config: Config) -> None:
        """Add an arm without each hook, of the faster of the arms `hooks` and `all auto hooks on`."""
        whole = [outcome for outcome in self.results.measured() if outcome.arm.name in (HOOKS, FORCED)]
        if whole:
            best = min(whole, key=Outcome.cost)
            self.results.ablated = best.arm.name
            off = {name: {**best.arm.variables, config.hooks[name].variable: "0"} for name in best.fired}
            self.compare([Arm(f"without {name}", variables=off[name], without=name) for name in off])

    def finish(self) -> Results:
        stock = self.results.stock.arm
        if self._together == 1 and self.results.compares():
            self._measure([stock])
        elif stock.name in self._running:
            self._profile(self._running[stock.name])
        self.results.complete = True
        return self.results

    def _choose_stock(self) -> list[Arm]:
        """Launches the stock arm that all others run beside, and returns tuned stock if that is a further arm."""
        results, wanted = self.results, self._job.stock
        first = _TUNED if wanted == Stock.TUNED else _DEFAULT
        results.outcomes[first.name] = Outcome(first)
        try:
            if wanted != Stock.DEFAULT:
                with self._outcome_of(self._launch(first)):
                    results.tuned_flags = self._running[first.name].tuned_flags()
            if first.tuned and results.tuned_flags:
                self._start([first])
        except BenchError as error:
            if not first.tuned or isinstance(error, ArgumentError):
                raise
        if first.tuned and (not results.tuned_flags or results.outcomes[TUNED].refused):
            self._stop(list(self._running))
            results.outcomes[STOCK] = Outcome(_DEFAULT)
        return [_TUNED] if wanted == Stock.BOTH and results.tuned_flags else []

    def _measure(self, group: list[Arm]) -> None:
        self._start(group)
        job, stock = self._job, self.results.stock.arm
        if group == [stock, _TUNED] and TUNED not in self._running:
            return  # stock takes its turns beside the next arm
        self._announce(f"Timing {', '.join(self._running) or 'nothing'}")
        for process in list(self._running.values()):  # the first steps after a wait are slower
            with self._outcome_of(process):
                process.ask("wake")
        measures: list[tuple[Callable[..., dict[str, float]], Iterable[tuple[Any, ...]], int]] = [
            (self._time_decode, itertools.product(job.batches, job.samplings), job.rounds),
            (self._time_prefill, itertools.product(job.prefills), job.rounds),
            (
                self._time_load,
                itertools.product(job.clients, job.load_samplings),
                min(job.rounds, LOAD_ROUNDS),
            ),
        ]
        for time, cases, rounds in measures:
            for case in cases:
                for turn in range(rounds):
                    for process in list(self._running.values())[:: -1 if turn % 2 else 1]:
                        with self._outcome_of(process) as outcome:
                            for measure, milliseconds in time(process, *case).items():
                                outcome.times.setdefault(measure, []).append(milliseconds)
                    self._save(self.results)
        for process in list(self._running.values()):
            self._score(process)
        for process in list(self._running.values()):
            if process.arm != stock or self._together == 1:
                self._profile(process)

    def _launch(self, arm: Arm) -> ArmProcess:
        if arm.name not in self._running:
            self._announce(f"Starting {arm.name}")
            name = re.sub(r"\W+", "-", arm.name, flags=re.ASCII)[:40].strip("-")
            stem = self._logs / f"{list(self.results.outcomes).index(arm.name)}-{name}"
            self._running[arm.name] = ArmProcess(self._job, arm, stem)
            self._unchecked.add(arm.name)
        return self._running[arm.name]

    def _start(self, group: list[Arm]) -> None:
        """Starts these arms, stops all others, and waits until all are up."""
        self._stop([name for name, process in self._running.items() if process.arm not in group])
        for process in [each for each in map(self._launch, group) if each.arm.name in self._unchecked]:
            self._unchecked.remove(process.arm.name)
            with self._outcome_of(process) as outcome:
                statuses = process.ask("hooks")
                outcome.ready_seconds.append(process.seconds_to_ready())
                if not self.results.machine:
                    found = map(process.ask, ("machine", "missing", "settings"))
                    self.results.machine, self.results.missing, self.results.settings = found
                outcome.fired = firing.fired(statuses)
                if process.arm.name == HOOKS:
                    self._offers = [r["reason"] for r in records.select(process.events, "hook.skipped", {})]
                if refusal := firing.refusal(process.arm, statuses):
                    raise BenchError(refusal)

    def _time_decode(self, process: ArmProcess, batch: int, sampling: Sampling) -> dict[str, float]:
        measure = self._job.decode_measure(batch, sampling)
        time, tokens = process.ask("decode", batch, self._job.steps, sampling)
        self.results.outcomes[process.arm.name].tokens.setdefault(measure, []).append(tokens)
        return {measure: time}

    def _time_prefill(self, process: ArmProcess, tokens: int) -> dict[str, float]:
        return {prefill_measure(tokens): process.ask("prefill", tokens)}

    def _time_load(self, process: ArmProcess, clients: int, sampling: Sampling) -> dict[str, float]:
        times = process.ask("load", clients, sampling)
        return dict(zip(self._job.load_measures(clients, sampling), times, strict=True))

    def _score(self, process: ArmProcess) -> None:
        """The peak is read first, because scoring takes memory."""
        with self._outcome_of(process) as outcome:
            if outcome.scores:
                return
            if memory := process.ask("memory"):
                outcome.memory = memory[0]
            outcome.scores, outcome.shared_scores = process.ask("scores"), process.ask("shared_scores")
            if has_nan(outcome.scores + outcome.shared_scores):
                raise BenchError("its log-probabilities are NaN")
        self._save(self.results)

    def _profile(self, process: ArmProcess) -> None:
        """After an arm's last timing, because the profiler slows later launches."""
        if not self._job.batches:
            return
        first, batch, tokens = self._job.batches[0], max(self._job.batches), max(self._job.prefills)
        with self._outcome_of(process) as outcome:
            if outcome.kernels or outcome.memory is None:
                return
            outcome.kernels = process.ask("kernels", first)
            if self._job.profile:
                if batch != first:
                    measure = self._job.decode_measure(batch, self._job.samplings[0])
                    outcome.profiles[measure] = process.ask("kernels", batch)
                outcome.profiles[prefill_measure(tokens)] = process.ask("prefill_kernels", tokens)
        self._save(self.results)

    def _count_room(self, with_tuned: bool) -> int:
        """How many arms fit on the card. Tuned stock is started to find out, as its graphs can add 50% of memory."""
        stock = self.results.stock.arm
        self._start([stock])
        room = self._further_room(stock)
        if room and with_tuned:
            self._start([stock, _TUNED])
            if TUNED in self._running:
                room = min(room, 1 + self._further_room(stock))
        return 1 + room

    def _further_room(self, stock: Arm) -> int:
        memory = self._running[stock.name].ask("memory")
        if memory is None:
            return 1
        peak, free = memory
        self._spare = self._spare or SPARE_MEMORY * (peak + free)
        return int(max(0, free - self._spare) / (peak * _HEADROOM + _CONTEXT))

    @contextlib.contextmanager
    def _outcome_of(self, process: ArmProcess) -> Iterator[Outcome]:
        """A failure refuses this arm, and the others go on."""
        outcome = self.results.outcomes[process.arm.name]
        try:
            yield outcome
        except ArgumentError:
            raise
        except BenchError as error:
            outcome.refused = str(error)
            if process.arm.tuned:
                self._announce(f"Tuned stock cannot be measured: {error}")
            if process.arm.tuned and outcome is not self.results.stock:
                self._crowded_out = len(self._running) > 1 and process.ran_out_of_memory()
            self._stop([process.arm.name])
            if outcome is self.results.stock:
                raise BenchError(f"stock vLLM cannot be measured: {error}") from None

    def _stop(self, names: list[str]) -> None:
        for name in names:
            self._running.pop(name).stop()
