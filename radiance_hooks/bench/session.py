"""Which arms run when.

Arms that fit on the card together take turns round by round, so that drift in its clocks falls on all alike.
Stock is in every such group. Where only one fits, stock runs before the others and again after them.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Self

from radiance_hooks.bench import firing
from radiance_hooks.bench.job import (
    FORCED,
    HOOKS,
    LOAD_ROUNDS,
    STOCK,
    ArgumentError,
    Arm,
    BenchError,
    Job,
    decode_measure,
    load_measures,
    prefill_measure,
)
from radiance_hooks.bench.process import ArmProcess
from radiance_hooks.bench.results import Outcome, Results, has_nan
from radiance_hooks.engine import records
from radiance_hooks.engine.schema import Config
from radiance_hooks.toolkit.graphs import SPARE_MEMORY

_HEADROOM, _CONTEXT = 1.1, 2**31  # an arm takes this much of stock's peak, and these bytes outside torch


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
        self._offers: list[str] = []  # why hooks were skipped in the arm `hooks`

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop(list(self._running))

    def compare(self, arms: Sequence[Arm]) -> None:
        """Measure these beside stock."""
        stock = self.results.outcomes.setdefault(STOCK, Outcome(Arm(STOCK, stock=True)))
        self.results.outcomes |= {arm.name: Outcome(arm) for arm in arms}
        if self._together is None:
            self._start([stock.arm])
            self._together = self._count_room()
        if self._together == 1:
            groups = [[stock.arm]] * (not stock.times) + [[arm] for arm in arms]
        else:
            size = self._together - 1
            groups = [[stock.arm, *arms[at : at + size]] for at in range(0, len(arms), size)]
        for group in groups:
            self._measure(group)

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
        stock = self.results.outcomes[STOCK]
        if self._together == 1 and len(self.results.measured()) > 1:
            self._measure([stock.arm])
        elif STOCK in self._running:
            self._profile(self._running[STOCK])
        self.results.complete = True
        return self.results

    def _measure(self, group: list[Arm]) -> None:
        self._start(group)
        self._announce(f"Timing {', '.join(self._running) or 'nothing'}")
        job = self._job
        for process in list(self._running.values()):  # the first steps after a wait are slower
            with self._outcome_of(process):
                process.ask("decode", job.batches[0], job.steps)
        for time, sizes, rounds in (
            (self._time_decode, job.batches, job.rounds),
            (self._time_prefill, job.prefills, job.rounds),
            (self._time_load, job.clients, min(job.rounds, LOAD_ROUNDS)),
        ):
            for size in sizes:
                for turn in range(rounds):
                    for process in list(self._running.values())[:: -1 if turn % 2 else 1]:
                        with self._outcome_of(process) as outcome:
                            for measure, milliseconds in time(process, size).items():
                                outcome.times.setdefault(measure, []).append(milliseconds)
                    self._save(self.results)
        for process in list(self._running.values()):
            self._score(process)
        for process in list(self._running.values()):
            if process.arm.name != STOCK or self._together == 1:
                self._profile(process)

    def _start(self, group: list[Arm]) -> None:
        """Nothing is timed until all are up."""
        self._stop([name for name, process in self._running.items() if process.arm not in group])
        new = [arm for arm in group if arm.name not in self._running]
        for arm in new:
            self._announce(f"Starting {arm.name}")
            name = re.sub(r"\W+", "-", arm.name, flags=re.ASCII)[:40].strip("-")
            stem = self._logs / f"{list(self.results.outcomes).index(arm.name)}-{name}"
            self._running[arm.name] = ArmProcess(self._job, arm, stem)
        for process in [self._running[arm.name] for arm in new]:
            with self._outcome_of(process) as outcome:
                statuses = process.ask("hooks")
                if not self.results.machine:
                    found = map(process.ask, ("machine", "missing", "settings"))
                    self.results.machine, self.results.missing, self.results.settings = found
                outcome.fired = firing.fired(statuses)
                if process.arm.name == HOOKS:
                    self._offers = [r["reason"] for r in records.select(process.events, "hook.skipped", {})]
                if refusal := firing.refusal(process.arm, statuses):
                    raise BenchError(refusal)

    def _time_decode(self, process: ArmProcess, batch: int) -> dict[str, float]:
        time, tokens = process.ask("decode", batch, self._job.steps)
        self.results.outcomes[process.arm.name].tokens.setdefault(decode_measure(batch), []).append(tokens)
        return {decode_measure(batch): time}

    def _time_prefill(self, process: ArmProcess, tokens: int) -> dict[str, float]:
        return {prefill_measure(tokens): process.ask("prefill", tokens)}

    def _time_load(self, process: ArmProcess, clients: int) -> dict[str, float]:
        return dict(zip(load_measures(clients), process.ask("load", clients), strict=True))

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
        first, batch, tokens = self._job.batches[0], max(self._job.batches), max(self._job.prefills)
        with self._outcome_of(process) as outcome:
            if outcome.kernels or outcome.memory is None:
                return
            outcome.kernels = process.ask("kernels", first)
            if self._job.profile:
                if batch != first:
                    outcome.profiles[decode_measure(batch)] = process.ask("kernels", batch)
                outcome.profiles[prefill_measure(tokens)] = process.ask("prefill_kernels", tokens)
        self._save(self.results)

    def _count_room(self) -> int:
        memory = self._running[STOCK].ask("memory")
        if memory is None:
            return 2
        peak, free = memory
        spare = SPARE_MEMORY * (peak + free)  # or prefill_graphs adds no graphs, and its gain goes unmeasured
        return 1 + int(max(0, free - spare) / (peak * _HEADROOM + _CONTEXT))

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
            self._stop([process.arm.name])
            if process.arm.name == STOCK:
                raise BenchError(f"stock vLLM cannot be measured: {error}") from None

    def _stop(self, names: list[str]) -> None:
        for name in names:
            self._running.pop(name).stop()
