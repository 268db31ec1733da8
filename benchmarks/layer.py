"""A GDN decoder layer made of our kernels, in which any linear can be handed to another GEMM.

Kernels that start early overlap their neighbours, so they are timed, and tuned, in the whole chain.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from matrices import Gemm, Matrix, normal
from timing import time_graph
from torch import Tensor

import radiance_kernels as kernels
from radiance_kernels import gdn
from radiance_kernels.formats import FORMATS
from radiance_kernels.gemm.matrix import STORED_TOKENS
from radiance_kernels.gemm.narrow import narrow_gemm_beside
from radiance_kernels.gemm.plans import Shape

KEYS, DIM = 16, 128
MOST_REQUESTS = 64  # A larger step counts as a prefill, and its recurrence is left out.
_ROTATED_BYTES = 160e6  # well over the L2 cache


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


class Layer:
    def __init__(self, form: str, geometry: Geometry) -> None:
        self.geometry, self.output = geometry, FORMATS[form].INPUT
        self.matrices = [Matrix(form, *shape) for shape in geometry.shapes]
        self.gemms: list[Gemm] = [matrix.ours for matrix in self.matrices]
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
        output, (in_proj, out_proj, gate_up, down) = self.output, self.gemms
        q, scale, residual, *y = kernels.add_rms_quant(
            x, x, self.norm, 1e-6, keep="plain" not in output, **output
        )
        mixed = self._mix(step, functools.partial(in_proj, q, scale), y[0] if y else q)
        q, scale = kernels.gdn_norm_quant(*mixed, self.head_norm, 1e-6, **output)
        q, scale, _ = kernels.add_rms_quant(out_proj(q, scale), residual, self.norm, 1e-6, **output)
        return down(*kernels.silu_mul_quant(gate_up(q, scale), **output))

    def _mix(
        self, step: gdn.Requests | None, in_proj: Callable[[], Tensor], y: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The two inputs of the gated norm."""
        qkvz, ba = self._beside(in_proj, y)
        qkv, z = qkvz.tensor_split([self.geometry.channels], 1)
        return z if step is None else self._recur(step, qkv, *ba.chunk(2, 1)), z

    def _beside(self, wide: Callable[[], Tensor], y: Tensor) -> tuple[Tensor, Tensor]:
        return narrow_gemm_beside(wide, y, self.ba) if len(y) <= STORED_TOKENS else (wide(), y @ self.ba.T)

    def _recur(self, step: gdn.Requests, qkv: Tensor, b: Tensor, a: Tensor) -> Tensor:
        out = qkv.new_empty(len(qkv), self.geometry.values, DIM)
        gdn.gdn_decode(out, qkv, b, a, self.parameters, self.cache, step, early=True)
        return out.flatten(1)


class Lone(NamedTuple):
    """A linear that is timed behind a norm, and not in a whole layer."""

    rows: int
    hidden: int

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return ((self.rows, self.hidden),)


# The output heads, and the linears of the MTP and DFlash2 drafters.
LONE_MODELS = {
    "27B": [
        (248320, 5120),
        (6144, 5120),
        (5120, 4096),
        (34816, 5120),
        (5120, 17408),
        (1280, 5120),
        (5120, 25600),
    ],
    "35B-A3B": [
        (248320, 2048),
        (6144, 2048),
        (2048, 4096),
        (12288, 2048),
        (2048, 6144),
        (512, 2048),
        (2048, 16384),
    ],
}


class LoneLayer:
    def __init__(self, form: str, geometry: Lone) -> None:
        self.geometry, self.matrices = geometry, [Matrix(form, *geometry)]
        self.gemms: list[Gemm] = [self.matrices[0].ours]
        self.norm = normal(geometry.hidden) / 10

    def __call__(self, step: gdn.Requests | None, x: Tensor) -> Tensor:
        return self.gemms[0](*kernels.add_rms_quant(x, x, self.norm, 1e-6, plain=True)[:2])


def layers_of(form: str, geometry: Geometry | Lone) -> list[Any]:
    size = sum(rows * depth for rows, depth in geometry.shapes) * FORMATS[form].BITS / 8
    if isinstance(geometry, Lone):
        return [LoneLayer(form, geometry) for _ in range(1 + min(int(_ROTATED_BYTES / size), 40))]
    return [Layer(form, geometry) for _ in range(2 + int(_ROTATED_BYTES / size))]


def time_layers(layers: list[Layer], requests: int) -> float:
    """Microseconds for a layer, in a step in which each request has one token."""
    step = gdn.Requests(torch.arange(1, requests + 1, dtype=torch.int32, device="cuda")[:, None])
    x = normal(requests, layers[0].geometry.hidden)
    calls = [functools.partial(layer, step if requests <= MOST_REQUESTS else None, x) for layer in layers]
    if requests >= 1024:  # the cache no longer matters
        return time_graph(calls[:2], 4).median
    return time_graph(calls * max(1, 4 // len(calls)), 10).median
