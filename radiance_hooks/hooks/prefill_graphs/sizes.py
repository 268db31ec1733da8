"""The graph sizes that a model gains from, beyond vLLM's. The rates are an H100's, from the presets' prefills."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearBase

from radiance_hooks.linears import describe

MOST_TOKENS = 4096  # keeps the graphs' memory within 2% of the card's
_TILE = 128  # tokens. The GEMMs pad to this anyway.
_MOST_TILED = 2048  # keeps the start-up short
_FP8_RATE, _PLAIN_RATE, _EXPERT_RATE = 450e12, 295e12, 150e12  # weights times tokens in a second
_EXPERT_BANDWIDTH = 2.5e12
_HOST_DENSE, _HOST_MOE = 0.85e-3, 1.75e-3  # seconds that a fast host needs to launch a layer
_SLOW_HOST = 2.0


@dataclass(frozen=True)
class Costs:
    """Of a step without a graph, in seconds."""

    host: float
    gpu_fixed: float
    gpu_per_token: float

    def gpu(self, tokens: int) -> float:
        return self.gpu_fixed + self.gpu_per_token * tokens


def costs_of(layers: list[Any]) -> Costs:
    host = fixed = per_token = 0.0
    for layer in layers:
        runner = getattr(layer.mlp, "experts", None)
        host += _HOST_DENSE if runner is None else _HOST_MOE
        if runner is not None:
            moe = runner.moe_config
            fixed += sum(part.nbytes for part in runner.routed_experts.parameters()) / _EXPERT_BANDWIDTH
            per_token += (
                3
                * moe.experts_per_token
                * moe.hidden_dim
                * moe.intermediate_size_per_partition
                / _EXPERT_RATE
            )
        for linear in (describe(module) for module in layer.modules() if isinstance(module, LinearBase)):
            rows, weight = sum(linear.layer.output_partition_sizes), getattr(linear.layer, "weight", None)
            in_fp8 = linear.input.dynamic or (weight is not None and weight.dtype == torch.float8_e4m3fn)
            per_token += linear.depth * rows / (_FP8_RATE if in_fp8 else _PLAIN_RATE)
    return Costs(host, fixed, per_token)


def further_sizes(costs: Costs, largest: int, most: int) -> list[int]:
    """Sizes above `largest`, up to `most`, at which a padded graph is no slower than no graph.

    While even a fast host takes longer than the GPU, padding is free, and there are four sizes to each doubling.
    While only a slow host does, they are one tile apart. Beyond that, a graph gains nothing.
    """
    sizes: list[int] = []
    size = largest
    while size < most:
        coarse = min(most, _next_multiple(size, max(8, 2 ** (size.bit_length() - 3))))
        if costs.gpu(coarse) <= costs.host:
            size = coarse
        elif costs.gpu(size) < costs.host * _SLOW_HOST and size < _MOST_TILED:
            size = min(coarse, _next_multiple(size, _TILE))
        else:
            break
        sizes.append(size)
    return sizes


def _next_multiple(size: int, stride: int) -> int:
    return (size // stride + 1) * stride
