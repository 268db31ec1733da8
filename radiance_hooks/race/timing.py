"""Times a call as a server runs it: from a CUDA graph, with nothing of its weights in the L2 cache."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

_SAMPLES = 9

Call = Callable[[], object]


class Timing(NamedTuple):
    us: float  # the median
    spread: float  # between the quartiles, also in microseconds


def _summary(samples: list[float], less: float = 0.0) -> Timing:
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return Timing(max(median - less, 0.01), high - low)


@functools.cache
def _stream_on(device: torch.device) -> torch.cuda.Stream:
    """torch keeps a cuBLAS workspace for every stream that has used one."""
    return torch.cuda.Stream(device)


class Stopwatch:
    """It holds memory of twice the L2 cache's size, which each timed call reads first."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pool = _stream_on(device), torch.cuda.graph_pool_handle()
        cache = torch.cuda.get_device_properties(device).L2_cache_size
        self._filler = torch.zeros(cache // 2, dtype=torch.float32, device=device)
        self._last: torch.cuda.CUDAGraph | None = None  # A pool lasts only while some graph uses it.
        self._overhead = _summary(self._samples(lambda: None, 4)).us

    def __call__(self, call: Call, tokens: int) -> Timing:
        return _summary(self._samples(call, 4 if tokens <= 256 else 1), self._overhead)

    def _samples(self, call: Call, repeats: int) -> list[float]:
        graph = torch.cuda.CUDAGraph()
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(_SAMPLES + 1)]
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            self._filler.sum()
            call()  # nothing can compile during a capture
            torch.cuda.empty_cache()  # nor can the allocator free what it has cached
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                for _ in range(repeats):
                    self._filler.sum()
                    call()
            finally:
                graph.capture_end()
            for _ in range(4):  # they keep the card busy while the host queues the others
                graph.replay()
            for mark in marks:
                graph.replay()
                mark.record()
        torch.cuda.synchronize()
        self._last = graph
        return [start.elapsed_time(end) * 1e3 / repeats for start, end in itertools.pairwise(marks)]


def on_the_host(call: Call, tokens: int) -> Timing:
    """For the CPU platform, which has neither graphs nor a queue of launches."""
    samples = []
    for _ in range(3):
        start = time.perf_counter()
        call()
        samples.append(1e6 * (time.perf_counter() - start))
    return _summary(samples)
