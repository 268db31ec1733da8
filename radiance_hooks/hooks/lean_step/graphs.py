"""CUDA graphs for the launches around the model's own graph. Each lasts for as long as one batch is steady.

So a graph may hold the address of anything that vLLM makes for a batch, or moves when a request arrives.
"""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import torch

import radiance_hooks
from radiance_hooks.hooks.lean_step import HOOK

Result = TypeVar("Result")
_PLAIN_RUNS = 2  # Nothing can compile during a capture, and a batch that soon changes would not repay one.


class Replay(Generic[Result]):
    """Stands for a function that launches the same work in every step. Without a `stream` it only calls that."""

    def __init__(self, site: str, stream: torch.cuda.Stream | None) -> None:
        self._site, self._stream = site, stream
        self._graph: Any = None  # An old graph stays until the next has taken over its memory pool.
        self._key: Hashable = None
        self.forget()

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
        self._graph.replay()
        return self._results[0]

    def _capture(self, work: Callable[[], Result]) -> bool:
        """`torch.cuda.graph` would wait for the card, and empty the allocator's cache."""
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.stream(self._stream):
                # Another thread may be waiting for the last step's output.
                graph.capture_begin(self._graph and self._graph.pool(), capture_error_mode="thread_local")
                try:
                    self._results = [work()]
                finally:
                    graph.capture_end()
        except Exception as error:
            # Such as a lack of memory. Nothing has run, so the step can still do without.
            self._stream, self._results = None, []
            radiance_hooks.skipped(HOOK, f"the {self._site} could not be captured: {error}", partly=True)
            return False
        self._graph = graph
        radiance_hooks.fired(HOOK, site=self._site)
        return True
