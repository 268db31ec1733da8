"""A GDN decoder layer made of our kernels, in which any linear can be handed to another GEMM.

Kernels that start early overlap their neighbours, so they are timed, and tuned, in the whole chain.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from mxfp4_gemm import humming_kernel, random_weights
from timing import time_graph
from torch import Tensor

import radiance_kernels as kernels
from radiance_kernels import gdn
from radiance_kernels.gemm import block_fp8, fp8, mxfp4
from radiance_kernels.gemm.bound import BoundGemm
from radiance_kernels.gemm.narrow import narrow_gemm_beside
from radiance_kernels.gemm.plans import Shape

KEYS, DIM = 16, 128
MOST_REQUESTS = 64  # beyond these a step is taken for a prefill, and the recurrence is left out
_ROTATED_BYTES = 160e6  # well over the L2 cache
Gemm = Callable[[Tensor, Tensor], Tensor]


class Geometry(NamedTuple):
    hidden: int
    mlp: int  # of the shared expert, in a mixture of experts
    values: int  # heads

    @property
    def channels(self) -> int:
        return (2 * KEYS + self.values) * DIM

    @property
    def shapes(self) -> tuple[Shape, ...]:
        """`in_proj_qkvz`, `out_proj`, `gate_up_proj` and `down_proj`."""
        hidden, mlp, mixed = self.hidden, self.mlp, self.values * DIM
        return (self.channels + mixed, hidden), (hidden, mixed), (2 * mlp, hidden), (hidden, mlp)


MODELS = {
    "27B": Geometry(5120, 17408, 48),
    "9B": Geometry(4096, 12288, 32),
    "4B": Geometry(2560, 9216, 32),
    "2B": Geometry(2048, 6144, 16),
    "35B-A3B": Geometry(2048, 512, 32),
    "122B-A10B": Geometry(3072, 1024, 64),
}


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device="cuda").to(dtype)


class Matrix:
    """Random weights in one format, with our GEMM bound to them."""

    def __init__(self, form: str, rows: int, depth: int) -> None:
        self.form = form
        self.ours: BoundGemm
        if form == "mxfp4":
            self.weights: Any = random_weights((rows, depth))
            self.ours = mxfp4.Mxfp4Gemm(mxfp4.pack(*self.weights[:2]))
            return
        shape = (rows, 1) if form == "fp8" else (rows // 128, depth // 128)
        scales = (0.5 + torch.rand(shape, device="cuda")) * depth**-0.5
        self.weights = normal(rows, depth, dtype=torch.float8_e4m3fn), scales
        self.ours = (fp8.Fp8Gemm if form == "fp8" else block_fp8.BlockFp8Gemm)(*self.weights)

    @functools.cached_property
    def stock(self) -> Gemm:
        """Humming, CUTLASS or DeepGEMM, on activations that are quantised already."""
        if self.form == "mxfp4":
            from radiance_hooks.linears.mxfp4 import humming_gemm

            return functools.partial(humming_gemm, *humming_kernel(self.weights))
        from vllm import _custom_ops
        from vllm.utils.deep_gemm import fp8_gemm_nt

        weight, scales = self.weights

        def deep_gemm(q: Tensor, scale: Tensor) -> Tensor:
            out = q.new_empty((len(q), len(weight)), dtype=torch.bfloat16)
            fp8_gemm_nt((q, scale), self.weights, out)
            return out

        def cutlass(q: Tensor, scale: Tensor) -> Tensor:
            return _custom_ops.cutlass_scaled_mm(q, weight.T, scale, scales, torch.bfloat16)

        return cutlass if self.form == "fp8" else deep_gemm


class Layer:
    def __init__(self, form: str, geometry: Geometry) -> None:
        self.geometry, self.group_size = geometry, 128 if form == "block_fp8" else None
        self.matrices = [Matrix(form, *shape) for shape in geometry.shapes]
        self.gemms: list[Gemm] = [matrix.ours for matrix in self.matrices]
        self.core: Callable[..., Any] = Layer.our_core
        self.project: Callable[..., Any] = Layer.beside
        self.side = torch.cuda.Stream()
        hidden, _, values = geometry
        self.ba = normal(2 * values, hidden) * hidden**-0.5
        self.norm, self.head_norm = normal(hidden) / 10, 1 + normal(DIM) / 10
        self.parameters = gdn.Parameters(
            normal(geometry.channels, 4) / 2, normal(values).float(), normal(values)
        )
        slots = 1 + MOST_REQUESTS
        self.cache = gdn.Cache(
            normal(slots, 6, geometry.channels).mT, normal(slots, values, DIM, DIM).float()
        )

    def __call__(self, step: gdn.Requests | None, x: Tensor) -> Tensor:
        groups, (in_proj, out_proj, gate_up, down) = self.group_size, self.gemms
        q, scale, residual, y = kernels.add_rms_quant_y(x, x, self.norm, 1e-6, group_size=groups)
        qkvz, ba = self.project(self, functools.partial(in_proj, q, scale), y)
        qkv, z = qkvz.tensor_split([self.geometry.channels], 1)
        mixed = z if step is None else self.core(self, step, qkv, *ba.chunk(2, 1))
        q, scale = kernels.gdn_norm_quant(mixed, z, self.head_norm, 1e-6, group_size=groups)
        q, scale, _ = kernels.add_rms_quant(out_proj(q, scale), residual, self.norm, 1e-6, group_size=groups)
        return down(*kernels.silu_mul_quant(gate_up(q, scale), group_size=groups))

    def beside(self, wide: Callable[[], Tensor], y: Tensor) -> tuple[Tensor, Tensor]:
        return narrow_gemm_beside(wide, y, self.ba) if len(y) <= fp8.MOST_TOKENS else (wide(), y @ self.ba.T)

    def our_core(self, step: gdn.Requests, qkv: Tensor, b: Tensor, a: Tensor) -> Tensor:
        out = qkv.new_empty(len(qkv), self.geometry.values, DIM)
        gdn.gdn_decode(out, qkv, b, a, self.parameters, self.cache, step, early=True)
        return out.flatten(1)


def layers_of(form: str, geometry: Geometry) -> list[Layer]:
    size = sum(rows * depth for rows, depth in geometry.shapes) / (2 if form == "mxfp4" else 1)
    return [Layer(form, geometry) for _ in range(2 + int(_ROTATED_BYTES / size))]


def time_layers(layers: list[Layer], requests: int) -> float:
    """Microseconds for a layer, in a step in which each request has one token."""
    step = gdn.Requests(torch.arange(1, requests + 1, dtype=torch.int32, device="cuda")[:, None])
    x = normal(requests, layers[0].geometry.hidden)
    calls = [functools.partial(layer, step if requests <= MOST_REQUESTS else None, x) for layer in layers]
    return time_graph(calls * max(1, 4 // len(calls)), 10).median
