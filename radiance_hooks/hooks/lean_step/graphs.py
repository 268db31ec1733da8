"""CUDA graphs for the launches around the model's own graph. Each lasts for as long as one batch is steady.

So a graph may hold the address of anything that vLLM makes for a batch, or moves when a request arrives.
"""

import warnings
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

import torch

import radiance_hooks
from radiance_hooks.hooks.lean_step import HOOK

Result = TypeVar("Result")
_PLAIN_RUNS = 2  # Nothing can compile during a capture, and a batch that soon changes would not repay one.
capturing: ContextVar["Capture | None"] = ContextVar("capturing", default=None)


class Capture:
    """`torch.cuda.graph` would wait for the card, and empty the allocator's cache."""

    def __init__(self, earlier: list[Any]) -> None:
        self.graphs: list[Any] = []
        self.launches: list[Callable[[], object]] = []
        self._pool = earlier[0].pool() if earlier else torch.cuda.graph_pool_handle()

    def begin(self) -> None:
        self.graphs.append(torch.cuda.CUDAGraph())
        # Another thread may be waiting for the last step's output.
        self.graphs[-1].capture_begin(self._pool, capture_error_mode="thread_local")

    def end(self) -> None:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self.graphs[-1].capture_end()
        if not any("Graph is empty" in str(warning.message) for warning in caught):
            self.launches.append(self.graphs[-1].replay)

    def insert(self, launch: Callable[[], object]) -> None:
        """For one of vLLM's graphs. No graph can hold another, so ours ends before it and a new one begins."""
        self.end()
        self.launches.append(launch)
        self.begin()


class Replay(Generic[Result]):
    """Stands for a function that launches the same work in every step. Without a `stream` it only calls that."""

    def __init__(self, site: str, stream: torch.cuda.Stream | None) -> None:
        self._site, self._stream = site, stream
        self._graphs: list[Any] = []  # Old graphs stay until the next have taken over their memory pool.
        self._launches: list[Callable[[], object]] = []
        self._key: Hashable = None
        self.forget()

    @property
    def is_captured(self) -> bool:
        return bool(self._results)

    def forget(self) -> None:
        self._runs, self._results = 0, list[Result]()

    def __call__(self, work: Callable[[], Result], key: Hashable = None) -> Result:
        """A replay writes into the tensors of the same result. `key` is whatever else the graph depends on."""
        if key != self._key:
            self._key = key
            self.forget()
        self._runs += 1
        if not self._results and (
            self._stream is None or self._runs <= _PLAIN_RUNS or not self._capture(work)
        ):
            return work()
        for launch in self._launches:
            launch()
        return self._results[0]

    def _capture(self, work: Callable[[], Result]) -> bool:
        capture = Capture(self._graphs)
        token = capturing.set(capture)
        try:
            with torch.cuda.stream(self._stream):
                capture.begin()
                try:
                    self._results = [work()]
                finally:
                    capture.end()
        except Exception as error:
            # A capture may run out of memory, for example. Nothing has run yet, so the step can go on without a graph.
            self._stream, self._results = None, []
            radiance_hooks.skipped(HOOK, f"the {self._site} could not be captured: {error}", partly=True)
            return False
        finally:
            capturing.reset(token)
        self._graphs, self._launches = capture.graphs, capture.launches
        radiance_hooks.fired(HOOK, site=self._site)
        return True
