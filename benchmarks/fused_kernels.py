"""Time the fused FP8 producers beside stock vLLM's, at Qwen3.5-27B's widths. Needs a card with FP8.

usage: PYTHONPATH=kernels python benchmarks/fused_kernels.py [--tokens 1 32 ...] [--json FILE]

Two tables time each producer alone. The third times the producers of one decoder layer between its four
CUTLASS GEMMs, where caches are as cold as they are in a model.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from timing import Timing, copy_bandwidth, describe_machine, time_graph
from torch import Tensor
from vllm import _custom_ops as ops
from vllm.kernels.triton.fused_sigmoid_gate_mul import fused_sigmoid_gate_mul
from vllm.model_executor.layers.fused_moe.silu_mul_token_quant import silu_mul_token_quant
from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8DynamicTokenSym
from vllm.models.qwen3_5.common.fused_gdn_gated_norm import fused_gdn_gated_rms_norm
from vllm.models.qwen3_5.nvidia.ops.fused_norm_quant import gemma_add_rms_norm, gemma_add_rms_norm_quant

import radiance_kernels

Producer = Callable[..., Any]

HIDDEN, INTERMEDIATE, HEADS, HEAD_DIM, QKVZ = 5120, 17408, 48, 128, 16384
CORE = HEADS * HEAD_DIM
EPS = 1e-6
WIDTHS = {
    "add_rms_quant": HIDDEN,
    "silu_mul_quant": INTERMEDIATE,
    "gdn_norm_quant": CORE,
    "gate_mul_quant": CORE,
}
ROTATED_BYTES = 400e6  # several times any L2 cache
CHAIN_LAYERS = 4


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def make_inputs(name: str, tokens: int) -> tuple[Any, ...]:
    width = WIDTHS[name]
    if name == "silu_mul_quant":
        return (randn(tokens, 2 * width),)
    pair = randn(tokens, width), randn(tokens, width)
    if name == "gate_mul_quant":
        return pair
    return *pair, randn(HEAD_DIM if name == "gdn_norm_quant" else width), EPS


def bytes_moved(name: str, tokens: int) -> int:
    """Two 16-bit inputs and the codes; the norm also writes the residual. Scales and weights are left out."""
    return tokens * WIDTHS[name] * (7 if name == "add_rms_quant" else 5)


def stock_producers(group_size: int | None) -> dict[str, list[Producer]]:
    """vLLM's ways to do each job. The first is the one that its dense Qwen3.5 layers take."""

    def quantise(y: Tensor) -> Any:
        if group_size:
            return per_token_group_quant_fp8(y, group_size, column_major_scales=True, use_ue8m0=False)
        return ops.scaled_fp8_quant(y, use_per_token_if_dynamic=True)

    def norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Any:
        if group_size:
            return *quantise(gemma_add_rms_norm(x, residual, weight, eps)), residual
        return *gemma_add_rms_norm_quant(x, residual, weight, eps, None, kFp8DynamicTokenSym)[:2], residual

    def silu(gate_up: Tensor) -> Any:
        y = gate_up.new_empty(len(gate_up), INTERMEDIATE)
        torch.ops._C.silu_and_mul(y, gate_up)
        return quantise(y)

    def silu_in_one_launch(gate_up: Tensor) -> Any:
        if group_size:
            fp8 = torch.float8_e4m3fn
            return ops.silu_and_mul_per_block_quant(gate_up, group_size, fp8, is_scale_transposed=True)
        return silu_mul_token_quant(gate_up)

    def gdn(x: Tensor, z: Tensor, weight: Tensor, eps: float) -> Any:
        y = torch.empty_like(x)
        fused_gdn_gated_rms_norm(x, z, weight, y, eps, HEADS, HEAD_DIM, True, "silu")
        return quantise(y)

    return {
        "add_rms_quant": [norm],
        "silu_mul_quant": [silu, silu_in_one_launch],
        "gdn_norm_quant": [gdn],
        "gate_mul_quant": [lambda x, gate: quantise(fused_sigmoid_gate_mul(x, gate)[0])],
    }


def time_alone(token_counts: list[int], group_size: int | None) -> Iterator[tuple[str, int, Timing, Timing]]:
    for name, candidates in stock_producers(group_size).items():
        for tokens in token_counts:
            copies = min(max(int(ROTATED_BYTES / bytes_moved(name, tokens)), 4), 128)
            inputs = [make_inputs(name, tokens) for _ in range(copies)]
            fused: Producer = partial(getattr(radiance_kernels, name), group_size=group_size)
            producers = [fused, *candidates]
            ours, *stock = (time_graph([partial(run, *args) for args in inputs]) for run in producers)
            yield name, tokens, min(stock), ours


class Layer:
    """The linears and norms of a Gated DeltaNet decoder layer, without its recurrent core."""

    def __init__(self) -> None:
        shapes = (QKVZ, HIDDEN), (HIDDEN, CORE), (2 * INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)
        self.weights = [randn(*shape).to(torch.float8_e4m3fn) for shape in shapes]
        self.scales = [torch.full((n, 1), k**-0.5, device="cuda") for n, k in shapes]
        self.norms = [randn(width) / 10 for width in (HIDDEN, HEAD_DIM, HIDDEN)]

    def linear(self, index: int, q: Tensor, scale: Tensor) -> Tensor:
        return ops.cutlass_scaled_mm(q, self.weights[index].T, scale, self.scales[index], torch.bfloat16)

    def run(self, producers: dict[str, Producer], x: Tensor, residual: Tensor, core: Tensor) -> Tensor:
        q, scale, residual = producers["add_rms_quant"](x, residual, self.norms[0], EPS)
        z = self.linear(0, q, scale)[:, -CORE:]
        x = self.linear(1, *producers["gdn_norm_quant"](core, z, self.norms[1], EPS))
        q, scale, residual = producers["add_rms_quant"](x, residual, self.norms[2], EPS)
        return self.linear(3, *producers["silu_mul_quant"](self.linear(2, q, scale)))


def time_layer(token_counts: list[int]) -> Iterator[tuple[str, int, Timing, Timing]]:
    layers = [Layer() for _ in range(CHAIN_LAYERS)]
    stock = {name: candidates[0] for name, candidates in stock_producers(None).items()}
    ours = {name: getattr(radiance_kernels, name) for name in WIDTHS}
    for tokens in token_counts:
        inputs = [(randn(tokens, HIDDEN), randn(tokens, HIDDEN), randn(tokens, CORE)) for _ in layers]
        before, after = (
            time_graph(
                [partial(layer.run, arm, *args) for layer, args in zip(layers, inputs, strict=True)] * 2
            )
            for arm in (stock, ours)
        )
        yield "layer", tokens, before, after


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 32, 512, 8192])
    parser.add_argument("--json", type=Path, help="also write every row, with its quantiles, to this file")
    options = parser.parse_args()

    machine, bandwidth = describe_machine(), copy_bandwidth()
    print(f"{machine}; copy bandwidth {bandwidth / 1e12:.2f} TB/s")
    records = []
    for title, rows in {
        "per token": time_alone(options.tokens, None),
        "1x128": time_alone(options.tokens, 128),
        "per token, between GEMMs": time_layer(options.tokens),
    }.items():
        print(f"\n{title:<26}tokens  stock us   ours us  speed-up  of bandwidth")
        for name, tokens, stock, ours in rows:
            speed_up = stock.median / ours.median
            line = f"{name:<26}{tokens:6}{stock.median:10.2f}{ours.median:10.2f}{speed_up:9.2f}x"
            if name in WIDTHS:
                line += f"{bytes_moved(name, tokens) / (ours.median * 1e-6) / bandwidth:14.0%}"
            print(line, flush=True)
            row = {"table": title, "kernel": name, "tokens": tokens}
            records.append(row | {"stock_us": stock._asdict(), "ours_us": ours._asdict()})
    if options.json:
        options.json.write_text(json.dumps({"machine": machine, "bandwidth": bandwidth, "rows": records}))


if __name__ == "__main__":
    main()
