"""Attention's output gate, x * sigmoid(gate), fused with quantisation to FP8 or NVFP4."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from radiance_kernels.common.arithmetic import round_to, sigmoid, widen
from radiance_kernels.common.checks import check_activation, check_partner
from radiance_kernels.common.launch import await_inputs, launch
from radiance_kernels.common.tiling import Shape
from radiance_kernels.producers.chunks import head_layout, load_chunks
from radiance_kernels.producers.output import Output, Prepared, define_producer
from radiance_kernels.producers.quantise import store_quantised
from radiance_kernels.producers.quantise_nvfp4 import store_nvfp4
from radiance_kernels.producers.quantise_static import store_static

_SHAPES = Shape(warps=8, vector=8), Shape(warps=16, vector=4)  # few tokens, many tokens


def gate_mul_quant(x: Tensor, gate: Tensor | None, **output: Any) -> tuple[Any, ...]:
    """Quantise `x * sigmoid(gate)`, or `x` alone. Each input is [M, K] or [M, H, D]. Returns `q, scale`.

    In NVFP4, those are packed codes and swizzled block scales.
    """
    return tuple(_produce(x, gate, Output(**output)))


def gate_mul_quant_reference(x: Tensor, gate: Tensor | None, **output: Any) -> tuple[Any, ...]:
    """The torch twin of `gate_mul_quant`."""
    _check(x, gate)
    y = x.flatten(1)
    if gate is not None:
        y = (y.float() * gate.flatten(1).float().sigmoid()).to(x.dtype)
    return Output(**output).written(y, x, has_nvfp4=True)


@triton.jit
def _gate_mul_quant(
    q: tl.tensor,
    scales: tl.tensor,
    fixed_scale: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    X_HEAD: tl.constexpr,
    X_HEAD_STRIDE: tl.constexpr,
    gate: tl.tensor,
    gate_stride: tl.tensor,
    GATE_HEAD: tl.constexpr,
    GATE_HEAD_STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    ROUND_FROM: tl.constexpr,
    Q_WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    COUNT: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    PACK: tl.constexpr = 2 if q.dtype.element_ty == tl.uint8 else 1  # columns in an element of q
    WIDTH: tl.constexpr = Q_WIDTH * PACK
    row = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * (CHUNK * PACK * COUNT)
    columns = first + tl.arange(0, CHUNK * PACK)
    await_inputs(PDL)
    if fixed_scale is not None:
        scale = tl.load(fixed_scale)
    if gate is not None:
        gates = load_chunks(gate + row * gate_stride, columns, WIDTH, COUNT, GATE_HEAD, GATE_HEAD_STRIDE)
    xs = load_chunks(x + row * x_stride, columns, WIDTH, COUNT, X_HEAD, X_HEAD_STRIDE)
    gated: tl.tuple = ()
    for i in tl.static_range(COUNT):
        y = widen(xs[i], PTX)
        if gate is not None:
            y = round_to(y * sigmoid(widen(gates[i], PTX), PTX), xs[i].dtype, PTX)
        gated += (y,)
    if PACK == 2:
        for i in tl.static_range(COUNT):
            store_nvfp4(q, scales, row, first + i * CHUNK * PACK, gated[i], scale, WIDTH)
    elif fixed_scale is not None:
        store_static(q + row * WIDTH, columns, gated, scale, WIDTH)
    else:
        store_quantised(q, scales, row, first, gated, WIDTH, GROUP, ROUND_FROM, PTX)


def _check(x: Tensor, gate: Tensor | None) -> tuple[int, int]:
    size = check_activation("x", x, heads=True)
    if gate is not None:
        check_partner("gate", gate, x, size, heads=True)
    return size


def _prepare(x: Tensor, gate: Tensor | None, output: Output) -> Prepared:
    q, scale = output.empty(x, _check(x, gate), has_nvfp4=True)

    def run() -> None:
        gate_layout = (None, 0, 0, 0) if gate is None else (gate, gate.stride(0), *head_layout(gate))
        scales = (scale, output.global_scale) if output.has_new_scales else (None, scale)
        inputs = x, x.stride(0), *head_layout(x), *gate_layout
        launch(
            _gate_mul_quant,
            q,
            *scales,
            *inputs,
            *output.constants,
            shapes=_SHAPES if output.needs_whole_rows else None,
        )

    return [q, scale], run


_produce = define_producer("gate_mul_quant", "Tensor x, Tensor? gate", _prepare)
