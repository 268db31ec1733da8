"""GPU timing under CUDA graphs, shared by the benchmarks."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import NamedTuple

import torch


class Timing(NamedTuple):
    """Microseconds per call: the median of the replays, and their 10th and 90th percentiles."""

    median: float
    low: float
    high: float


def time_graph(calls: Sequence[Callable[[], object]], replays: int = 30) -> Timing:
    """Capture `calls` in one CUDA graph and time its replays.

    Give each call its own inputs, or the cache is what gets measured. Results stay alive during the capture,
    so that outputs rotate too.
    """
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for call in dict.fromkeys(calls):
            call()  # compile outside the capture
        graph.capture_begin()
        results = [call() for call in calls]
        graph.capture_end()
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        graph.replay()
        for mark in marks:
            graph.replay()
            mark.record()
    torch.cuda.synchronize()
    del results, graph
    torch.cuda.empty_cache()
    times = [start.elapsed_time(end) * 1e3 / len(calls) for start, end in itertools.pairwise(marks)]
    deciles = statistics.quantiles(times, n=10)
    return Timing(statistics.median(times), deciles[0], deciles[-1])


def copy_bandwidth() -> float:
    """Bytes read plus bytes written per second, by a 1 GiB copy within the card."""
    source = torch.randint(256, (1 << 30,), dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    target.copy_(source)
    times = []
    for _ in range(10):  # not in a graph, where a copy may be handed to a slower engine
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        target.copy_(source)
        start.record()
        target.copy_(source)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e-3)
    return 2 * source.nbytes / statistics.median(times)


def describe_machine() -> str:
    """The card and the versions, which belong beside every figure."""
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "triton", "vllm"))
    return f"{torch.cuda.get_device_name()}, {versions}"
