"""A worker's counters, and the thread that keeps its file up to date."""

import atexit
import contextlib
import os
import threading
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

from radiance_hooks.binding import names
from radiance_hooks.engine import board, runtime, switches, versions
from radiance_hooks.formats.experts import stats_file
from radiance_hooks.hooks.expert_stats import GRACE, HOOK
from radiance_hooks.hooks.expert_stats.counters import BYPASSED, Counters
from radiance_hooks.hooks.expert_stats.rows import Ranks


class Recorder:
    def __init__(self, folder: str, period: float, vllm_config: Any) -> None:
        tp = names.get_tp_group()
        self._ranks = Ranks(vllm_config.parallel_config.data_parallel_rank, tp.rank_in_group, tp.world_size)
        self._parts: dict[str, Counters] = {}
        self._period = min(period, threading.TIMEOUT_MAX)
        self._model = vllm_config.model_config.model
        self._started, self._id = datetime.now(UTC), os.urandom(8).hex()
        ranks = {
            "dp": vllm_config.parallel_config.data_parallel_index,
            "pp": names.get_pp_group().rank_in_group,
            "tp": tp.rank_in_group,
        }
        self._origin = {"host": os.uname().nodename, "pid": os.getpid(), "vllm": versions.installed("vllm")}
        self._origin |= {f"{axis}_rank": rank for axis, rank in ranks.items()}
        # Run ids and pids can repeat, in a container for one. The random id cannot.
        place = "-".join(f"{axis}{rank}" for axis, rank in ranks.items())
        self.path = Path(folder, f"experts-{self._started:%Y%m%dT%H%M%SZ}-{place}-{self._id}.json")
        self._between_steps = threading.RLock()
        self._stream: torch.cuda.Stream | None = None
        self._pauses = 0
        self._changed = True
        self._snapshot: list[stats_file.Layer] = []
        self._saved = False
        self._problem: str | None = None
        self._warned_of: set[str] = set()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep_writing, name=HOOK, daemon=True)

    def counters_for(self, part: str) -> Counters:
        if part not in self._parts:
            self._parts[part] = Counters(part, self._ranks)
        return self._parts[part]

    @property
    def has_started(self) -> bool:
        return self._thread.ident is not None

    def start(self, device: torch.device) -> None:
        if not self.has_started:
            self._stream = torch.cuda.current_stream() if device.type == "cuda" else None
            self._thread.start()
            atexit.register(self.stop)  # an `LLM` object may never shut its worker down

    def stop(self) -> None:
        atexit.unregister(self.stop)
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(GRACE)

    def expect(self, part: str, tokens: int) -> None:
        """The model is about to run on real tokens. Before the start there are none, only captures and warm-up."""
        if not self.has_started or self._pauses or (counters := self._parts.get(part)) is None:
            return
        counters.expect(tokens)
        counters.served += tokens if part == "target" else 0  # one announcement may cover many draft passes
        self._changed = True
        if self._stream is not None:
            self._stream = torch.cuda.current_stream(self._stream.device)

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """The counters are not copied during this block, so a file never holds half a step."""
        with self._between_steps:
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Nothing is counted during this block."""
        with self._between_steps:
            for counters in self._parts.values():
                counters.expect(0)
            self._pauses += 1
            try:
                yield
            finally:
                self._pauses -= 1

    def _keep_writing(self) -> None:
        self._write(complete=False)  # at once, so that a bad folder is reported at start-up
        while not self._stopping.wait(self._period):
            self._write(complete=False)
        self._write(complete=True)

    def _write(self, complete: bool) -> None:
        try:
            if self._changed:
                self._snapshot, self._saved = self._take_snapshot(), False
            replica = self._ranks.tp_rank > 0 and not any(layer.tokens for layer in self._snapshot)
            if replica or (self._saved and not complete):
                return
            started, now = (
                time.isoformat(timespec="microseconds") for time in (self._started, datetime.now(UTC))
            )
            run_id = os.environ.get(switches.RUN_ID, "")
            about = self._id, run_id, self._model, started, now, complete, self._origin
            stats_file.write(self.path, stats_file.Record(*about, self._snapshot))
        except (OSError, RuntimeError) as error:  # the disk, or a card that has failed
            if self._problem != (problem := getattr(error, "strerror", None) or str(error)):
                self._problem = problem
                reason = f"{problem}. Serving and counting go on, and the next period tries again."
                _emit("warning", "stats.unwritable", path=str(self.path), reason=reason)
            return
        if self._problem is not None or complete:
            _emit("info", "stats.written", path=str(self.path))
        self._saved, self._problem = True, None

    def _take_snapshot(self) -> list[stats_file.Layer]:
        """The copy queues behind the last step. Only this thread waits for it."""
        with (
            self._between_steps,
            torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext(),
        ):
            self._changed = False
            copies = [(counters, counters.copy_to_host()) for counters in self._parts.values()]
            copied = self._stream.record_event(torch.cuda.Event(blocking=True)) if self._stream else None
        if copied is not None:
            copied.synchronize()
        layers = [layer for counters, copy in copies for layer in counters.layers(*copy)]
        if bypassed := {layer.name for layer in layers if layer.reason == BYPASSED} - self._warned_of:
            self._warned_of |= bypassed
            _emit("warning", "stats.incomplete", reason=BYPASSED, layers=len(bypassed), layer=min(bypassed))
        loads = [
            layer.counts for layer in layers if layer.part == "target" and layer.counts and any(layer.counts)
        ]
        if loads:
            board.post(
                "metrics", "expert_imbalance", max(max(load) * len(load) / sum(load) for load in loads)
            )
        return layers


def _emit(level: str, event: str, **fields: Any) -> None:
    runtime.emit(level, event, hook=HOOK, **fields)
