"""One GDN decoder layer of the 27B under CUDA graphs, with and without `gdn_decode` and `fp8_gemm`.

    python benchmarks/decode_layer.py

Kernels that start early overlap their neighbours, so they are timed, and tuned, in the whole chain.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from mxfp4_gemm import SHAPES, random_weights
from timing import describe_machine, time_graph
from torch import Tensor

import radiance_kernels as kernels
from radiance_kernels import gdn
from radiance_kernels.gemm import mxfp4

HIDDEN, KEYS, VALUES, DIM = 5120, 16, 48, 128
CHANNELS = (2 * KEYS + VALUES) * DIM
LAYERS = 3  # each is several times the L2 cache
STEPS = ((1, 1), (8, 1), (32, 1), (64, 1), (256, 1), (1, 4), (8, 4), (32, 4))  # requests, and tokens of each
Gemm = Callable[..., Tensor]


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device="cuda").to(dtype)


def weights_of(form: str, rows: int, depth: int) -> tuple[Any, ...]:
    if form == "mxfp4":
        return (mxfp4.pack(*random_weights((rows, depth))[:2]),)
    return normal(rows, depth, dtype=torch.float8_e4m3fn), torch.full((rows, 1), depth**-0.5, device="cuda")


def cutlass(q: Tensor, scale: Tensor, weight: Tensor, weight_scale: Tensor) -> Tensor:
    from vllm import _custom_ops

    return _custom_ops.cutlass_scaled_mm(q, weight.T, scale, weight_scale, torch.bfloat16)


class Layer:
    def __init__(self, form: str) -> None:
        gate_up, down, merged, _, out = SHAPES["27B"]
        self.weights = [weights_of(form, *shape) for shape in (merged, out, gate_up, down)]
        self.norm, self.head_norm = normal(HIDDEN) / 10, 1 + normal(DIM) / 10
        self.parameters = gdn.Parameters(normal(CHANNELS, 4) / 2, normal(VALUES).float(), normal(VALUES))
        slots = 1 + max(requests * tokens for requests, tokens in STEPS)
        self.cache = gdn.Cache(normal(slots, 6, CHANNELS).mT, normal(slots, VALUES, DIM, DIM).float())

    def __call__(self, gemm: Gemm, core: Callable[..., Any], step: gdn.Requests, x: Tensor) -> Tensor:
        q, scale, residual = kernels.add_rms_quant(x, x, self.norm, 1e-6)
        projected = gemm(q, scale, *self.weights[0])
        q, scale = core(self, step, *projected.split([CHANNELS, VALUES * DIM, VALUES, VALUES], 1))
        q, scale, _ = kernels.add_rms_quant(gemm(q, scale, *self.weights[1]), residual, self.norm, 1e-6)
        return gemm(*kernels.silu_mul_quant(gemm(q, scale, *self.weights[2])), *self.weights[3])

    def our_core(self, step: gdn.Requests, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor) -> Any:
        out = qkv.new_empty(len(qkv), VALUES, DIM)
        gdn.gdn_decode(out, qkv, b, a, self.parameters, self.cache, step, early=True)
        return kernels.gdn_norm_quant(out.flatten(1), z, self.head_norm, 1e-6)

    def vllm_core(self, step: gdn.Requests, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor) -> Any:
        from vllm import _custom_ops
        from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_update
        from vllm.third_party.flash_linear_attention.ops import fused_recurrent

        (taps, *gates), (slots, starts, accepted) = self.parameters, step
        out = qkv.new_empty(len(qkv), VALUES, DIM)
        where = slots[:, 0], accepted, starts, slots.shape[1]
        mixed = causal_conv1d_update(qkv, self.cache.history, taps, None, "silu", *where)
        if starts is None:
            fused_recurrent.fused_recurrent_gated_delta_rule_packed_decode(
                mixed, a, b, *gates, DIM**-0.5, self.cache.states, out[:, None], slots[:, 0], True
            )
            return kernels.gdn_norm_quant(out.flatten(1), z, self.head_norm, 1e-6)
        _custom_ops.fused_gdn_decode_post_conv_mtp(
            *(mixed, a, b, *gates, slots, starts, accepted, self.cache.states),
            *(z.unflatten(1, (VALUES, DIM)), self.head_norm, out, DIM**-0.5, 1e-6),
        )
        return kernels.gate_mul_quant(out.flatten(1), None)


def time_layers(
    layers: list[Layer], gemm: Gemm, core: Callable[..., Any], requests: int, tokens: int
) -> float:
    """Microseconds for a layer."""
    counting = functools.partial(torch.arange, dtype=torch.int32, device="cuda")
    step = gdn.Requests(counting(1, requests * tokens + 1).view(requests, tokens))
    if tokens > 1:
        step = gdn.Requests(step.slots, counting(requests + 1) * tokens, counting(requests) % tokens + 1)
    x = normal(requests * tokens, HIDDEN)
    return time_graph([functools.partial(layer, gemm, core, step, x) for layer in layers] * 4, 10).median


def main() -> None:
    print(f"{describe_machine()}\nmicroseconds for a layer, with vLLM's GDN core / with ours")
    gemms: dict[str, dict[str, Gemm]] = {
        "mxfp4": {"ours": mxfp4.mxfp4_gemm},
        "fp8": {"CUTLASS": cutlass, "ours": kernels.fp8_gemm},
    }
    for form, rivals in gemms.items():
        layers = [Layer(form) for _ in range(LAYERS)]
        for requests, tokens in STEPS:
            cells = []
            for name, gemm in rivals.items():
                if gemm is not kernels.fp8_gemm or requests * tokens <= kernels.fp8.MOST_TOKENS:
                    times = (
                        time_layers(layers, gemm, c, requests, tokens)
                        for c in (Layer.vllm_core, Layer.our_core)
                    )
                    cells.append("{} GEMM {:7.1f} / {:7.1f}".format(name, *times))
            print(f"{form:6} {requests:3} requests of {tokens}   " + "   ".join(cells), flush=True)


if __name__ == "__main__":
    main()
