"""Attention's output gate, x * sigmoid(gate), fused with FP8 quantisation."""

import triton
import triton.language as tl
from torch import Tensor

from radiance_kernels.arithmetic import round_to, sigmoid, widen
from radiance_kernels.checks import check_activation, check_partner
from radiance_kernels.chunks import head_layout, load_chunks
from radiance_kernels.launch import await_inputs, launch
from radiance_kernels.quantise import empty_quantised, quantise_reference, store_quantised
from radiance_kernels.registry import define_op
from radiance_kernels.tiling import Shape

_SHAPES = Shape(warps=16, vector=4), Shape(warps=8, vector=8)  # few tokens, many tokens


def gate_mul_quant(x: Tensor, gate: Tensor, *, group_size: int | None = None) -> tuple[Tensor, Tensor]:
    """Quantise `x * sigmoid(gate)`. Each input is [M, K] or [M, H, D]. Returns `q, scale`."""
    return _op(x, gate, group_size)


def gate_mul_quant_reference(
    x: Tensor, gate: Tensor, *, group_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """The torch twin of `gate_mul_quant`."""
    _check(x, gate)
    y = x.flatten(1).float() * gate.flatten(1).float().sigmoid()
    return quantise_reference(y.to(x.dtype), group_size)


@triton.jit
def _gate_mul_quant(
    q: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    gate: tl.tensor,
    gate_stride: tl.tensor,
    X_HEAD: tl.constexpr,
    X_HEAD_STRIDE: tl.constexpr,
    GATE_HEAD: tl.constexpr,
    GATE_HEAD_STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    COUNT: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * (CHUNK * COUNT)
    columns = first + tl.arange(0, CHUNK)
    await_inputs(PDL)
    gates = load_chunks(gate + row * gate_stride, columns, WIDTH, COUNT, GATE_HEAD, GATE_HEAD_STRIDE)
    xs = load_chunks(x + row * x_stride, columns, WIDTH, COUNT, X_HEAD, X_HEAD_STRIDE)
    gated: tl.tuple = ()
    for i in tl.static_range(COUNT):
        gated += (round_to(widen(xs[i], PTX) * sigmoid(widen(gates[i], PTX), PTX), xs[i].dtype, PTX),)
    store_quantised(q, scales, row, first, gated, WIDTH, GROUP, PTX)


def _check(x: Tensor, gate: Tensor) -> tuple[int, int]:
    size = check_activation("x", x, heads=True)
    check_partner("gate", gate, x, size, heads=True)
    return size


def _allocate(x: Tensor, gate: Tensor, group_size: int | None) -> tuple[Tensor, Tensor]:
    return empty_quantised(x, *_check(x, gate), group_size)


def _run(x: Tensor, gate: Tensor, group_size: int | None) -> tuple[Tensor, Tensor]:
    q, scale = _allocate(x, gate, group_size)
    inputs = x, x.stride(0), gate, gate.stride(0), *head_layout(x), *head_layout(gate)
    launch(_gate_mul_quant, q, scale, *inputs, group_size or 0, shapes=None if group_size else _SHAPES)
    return q, scale


_op = define_op("gate_mul_quant(Tensor x, Tensor gate, int? group_size) -> (Tensor, Tensor)", _run, _allocate)
