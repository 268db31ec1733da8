"""Our MXFP4 GEMM beside vLLM's Humming kernel, each with its activation quantisation. Needs a Hopper card.

python benchmarks/mxfp4_gemm.py [27B] [9B]
"""

import functools
import statistics
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from timing import describe_machine, time_graph
from torch import Tensor

from radiance_kernels import gate_mul_quant
from radiance_kernels.gemm import mxfp4

Shape = tuple[int, int]  # N, K
Linear = Callable[[Tensor], Tensor]
SHAPES = {  # gate_up, down, the merged GDN projection, qkv, and the output projections
    "27B": ((34816, 5120), (5120, 17408), (16480, 5120), (14336, 5120), (5120, 6144)),
    "9B": ((24576, 4096), (4096, 12288), (12352, 4096), (10240, 4096), (4096, 4096)),
}
RANGES = {"1 to 32": (1, 2, 4, 8, 16, 32), "64 to 1024": (64, 128, 256, 512, 1024), "4096": (4096,)}
ROTATED_BYTES = 130e6  # well over the L2 cache


def random_weights(shape: Shape) -> mxfp4.Weights:
    rows, depth = shape
    codes = torch.randint(256, (rows, depth // 2), dtype=torch.uint8, device="cuda")
    return mxfp4.Weights(
        codes, torch.randint(117, 122, (rows, depth // 32), dtype=torch.uint8, device="cuda")
    )


def copies_of(weights: mxfp4.Weights) -> range:
    return range(min(int(ROTATED_BYTES / weights.codes.nbytes) + 2, 16))


def activations(tokens: int, shape: Shape) -> Tensor:
    return torch.randn(tokens, shape[1], dtype=torch.bfloat16, device="cuda")


def ours(weights: mxfp4.Weights) -> Linear:
    gemm = mxfp4.Mxfp4Gemm(mxfp4.pack(weights.codes, weights.exponents))
    return lambda x: gemm(*gate_mul_quant(x, None))


def humming(weights: mxfp4.Weights) -> Linear:
    kernel, layer = humming_kernel(weights)
    return functools.partial(kernel.apply_weights, layer)


def humming_kernel(weights: mxfp4.Weights) -> tuple[Any, Any]:
    """The kernel as a compressed-tensors checkpoint gets it, and its layer."""
    from vllm.model_executor.kernels.linear.mxfp4.base import MxFp4LinearLayerConfig
    from vllm.model_executor.kernels.linear.mxfp4.humming import HummingMxFp4LinearKernel
    from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp4Dynamic

    layer = torch.nn.Module()
    layer.weight = torch.nn.Parameter(weights.codes.clone(), requires_grad=False)
    layer.weight_scale = torch.nn.Parameter(weights.exponents.clone(), requires_grad=False)
    sizes = {"input_size_per_partition": weights.depth, "output_partition_sizes": [len(weights.codes)]}
    vars(layer).update(sizes, params_dtype=torch.bfloat16, has_bias=False)
    kernel = HummingMxFp4LinearKernel(MxFp4LinearLayerConfig(kMxfp4Dynamic))
    kernel.process_weights_after_loading(layer)
    return kernel, layer


def time_linears(linears: Sequence[Linear], x: Tensor, replays: int = 10) -> float:
    """Microseconds for a call, over copies of one layer, in a graph of about a millisecond at most."""
    calls = [functools.partial(linear, x) for linear in linears]
    return time_graph(calls[:3] if len(x) > 1024 else calls * max(1, 8 // len(calls)), replays).median


def error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected).norm() / expected.norm())


def main(models: list[str]) -> None:
    if unknown := set(models) - set(SHAPES):
        raise SystemExit(f"unknown model {min(unknown)!r}\n{__doc__}")
    print(describe_machine())
    for model in models:
        ratios: dict[int, list[float]] = {tokens: [] for counts in RANGES.values() for tokens in counts}
        print(f"\n{model + ', us, Humming / ours':24}" + "".join(f"{tokens:>13}" for tokens in ratios))
        for shape in SHAPES[model]:
            weights, cells = random_weights(shape), []
            arms = [[make(weights) for _ in copies_of(weights)] for make in (humming, ours)]
            for tokens, found in ratios.items():
                x = activations(tokens, shape)
                if not error(arms[1][0](x), arms[0][0](x).float()) < 0.02:
                    raise SystemExit(f"the two kernels disagree on {shape} at {tokens} tokens")
                theirs, mine = (time_linears(arm, x) for arm in arms)
                found.append(theirs / mine)
                cells.append(f"{theirs:.1f}/{mine:.1f}")
            print(f"{shape[0]:>10} x {shape[1]:<11}" + "".join(f"{cell:>13}" for cell in cells), flush=True)
        for label, counts in RANGES.items():
            mean = statistics.geometric_mean(ratio for tokens in counts for ratio in ratios[tokens])
            print(f"{label} tokens: geometric mean {mean:.3f}x")


if __name__ == "__main__":
    main(sys.argv[1:] or ["27B"])
