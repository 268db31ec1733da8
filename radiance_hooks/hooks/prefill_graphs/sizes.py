"""The graph sizes that a model gains from, beyond vLLM's.

A graph pads its step, and padding is free only while the CPU would take longer to launch the step than the GPU to
run it. CPUs differ by a factor of two, so that time is measured. The GPU's follows from the card's rates.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from radiance_hooks.binding import names
from radiance_hooks.hooks.prefill_graphs.rates import Rates
from radiance_hooks.linears import describe
from radiance_hooks.toolkit.graphs import SPARE_MEMORY

MOST_TOKENS = 8192  # keeps the graphs' memory within 2% of the card's, and the start-up short
_TIMED_TOKENS = 256  # too many for the kernels of decode steps, and too few to keep the GPU busy
# Sizes get finer once the GPU's time passes this share of the CPU's. Our hooks may take the CPU longer to
# launch than stock's kernels.
_FINE_FROM = 0.75
# What a whole prefill achieves, as a share of the rates of a lone 16-bit GEMM.
_FP8_SHARE, _PLAIN_SHARE, _EXPERT_SHARE, _READING_SHARE = 9 / 7, 26 / 35, 3 / 7, 25 / 27


@dataclass(frozen=True)
class GpuTime:
    """Of a prefill, in seconds."""

    fixed: float
    per_token: float

    def __call__(self, tokens: int) -> float:
        return self.fixed + self.per_token * tokens


def estimate_gpu_time(layers: list[Any], rates: Rates) -> GpuTime:
    fixed = per_token = 0.0
    for layer in layers:
        if (runner := getattr(layer.mlp, "experts", None)) is not None:
            moe = runner.moe_config
            fixed += sum(part.nbytes for part in runner.routed_experts.parameters()) / _READING_SHARE
            weights = 3 * moe.experts_per_token * moe.hidden_dim * moe.intermediate_size_per_partition
            per_token += weights / _EXPERT_SHARE
        for linear in (
            describe(module) for module in layer.modules() if isinstance(module, names.LinearBase)
        ):
            rows, weight = sum(linear.layer.output_partition_sizes), getattr(linear.layer, "weight", None)
            in_fp8 = linear.input.dynamic or (weight is not None and weight.dtype == torch.float8_e4m3fn)
            per_token += linear.depth * rows / (_FP8_SHARE if in_fp8 else _PLAIN_SHARE)
    return GpuTime(fixed / rates.bytes, per_token / rates.products)


@torch.inference_mode()
def measure_launch_time(
    vllm_config: Any, prepare: Callable[[Any], Callable[[Any], None]], most: int
) -> float:
    """The seconds in which the CPU launches a prefill without a graph. `prepare` makes vLLM's dummy steps."""
    tokens, times = min(_TIMED_TOKENS, most, vllm_config.model_config.max_model_len), []
    forward = prepare(names.BatchExecutionDescriptor(names.CUDAGraphMode.NONE, tokens, 1))
    for _ in range(4):  # the first may compile
        start = time.perf_counter()
        forward(names.CUDAGraphMode.NONE)
        times.append(time.perf_counter() - start)
        torch.accelerator.synchronize()
    return min(times)


def has_room(vllm_config: Any) -> bool:
    """Whether more graphs fit. Usually they do, because vLLM measures them and gives the KV cache the rest."""
    cache = vllm_config.cache_config
    is_fixed = cache.kv_cache_memory_bytes or cache.num_gpu_blocks_override
    if not is_fixed and (
        cache.enable_extensible_kv_cache or names.envs.VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS
    ):
        return True
    free, total = torch.accelerator.get_memory_info()
    return free / total >= SPARE_MEMORY


def further_sizes(gpu_time: GpuTime, launch_time: float, largest: int, most: int) -> list[int]:
    """Above `largest` and up to `most`. There are four to each doubling, and sixteen near the end."""
    sizes, size = [], largest
    while size < most:
        stride = max(32, 2 ** (size.bit_length() - 3))
        if gpu_time(_next_multiple(size, stride)) > _FINE_FROM * launch_time:
            stride //= 4
        size = min(most, _next_multiple(size, stride))
        if gpu_time(size) > launch_time:
            break
        sizes.append(size)
    return sizes


def _next_multiple(size: int, stride: int) -> int:
    return (size // stride + 1) * stride
