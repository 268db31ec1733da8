"""Attention's output gate, x * sigmoid(gate), fused with quantisation to FP8 or NVFP4."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from radiance_kernels.common.arithmetic import round_to, sigmoid, widen
from radiance_kernels.common.checks import check_activation, check_partner
from radiance_kernels.common.launch import await_inputs, launch
from radiance_kernels.common.registry import define_producer
from radiance_kernels.common.tiling import Shape
from radiance_kernels.producers.chunks import head_layout, load_chunks
from radiance_kernels.producers.quantise import empty_quantised, quantise_reference, store_quantised
from radiance_kernels.producers.quantise_nvfp4 import empty_nvfp4, quantise_nvfp4_reference, store_nvfp4
from radiance_kernels.producers.quantise_static import check_scale, quantise_static_reference, store_static

_SHAPES = Shape(warps=8, vector=8), Shape(warps=16, vector=4)  # few tokens, many tokens


def gate_mul_quant(
    x: Tensor,
    gate: Tensor | None,
    *,
    group_size: int | None = None,
    round_from: int = 0,
    scale: Tensor | None = None,
    global_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Quantise `x * sigmoid(gate)`, or `x` alone. Each input is [M, K] or [M, H, D]. Returns `q, scale`.

    The result is FP8 with a scale per token, or per `group_size` columns, or with the given static `scale`.
    With `global_scale`, the inverse of the tensor's scale, it is NVFP4: packed codes and swizzled block scales.
    """
    _check_scheme(group_size, scale, global_scale)
    if scale is not None:
        return _static_op(x, gate, scale), scale
    return _op(x, gate, group_size, round_from) if global_scale is None else _nvfp4_op(x, gate, global_scale)


def gate_mul_quant_reference(
    x: Tensor,
    gate: Tensor | None,
    *,
    group_size: int | None = None,
    round_from: int = 0,
    scale: Tensor | None = None,
    global_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The torch twin of `gate_mul_quant`."""
    _check_scheme(group_size, scale, global_scale)
    _check(x, gate)
    y = x.flatten(1)
    if gate is not None:
        y = (y.float() * gate.flatten(1).float().sigmoid()).to(x.dtype)
    if scale is not None:
        return quantise_static_reference(y, scale), scale
    return (
        quantise_reference(y, group_size, round_from)
        if global_scale is None
        else quantise_nvfp4_reference(y, global_scale)
    )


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


def _check_scheme(group_size: int | None, scale: Tensor | None, global_scale: Tensor | None) -> None:
    if (group_size is not None) + (scale is not None) + (global_scale is not None) > 1:
        raise ValueError("group_size, scale and global_scale each select a scheme: give at most one")


def _check(x: Tensor, gate: Tensor | None) -> tuple[int, int]:
    size = check_activation("x", x, heads=True)
    if gate is not None:
        check_partner("gate", gate, x, size, heads=True)
    return size


def _layouts(x: Tensor, gate: Tensor | None) -> tuple[object, ...]:
    gate_layout = (None, 0, 0, 0) if gate is None else (gate, gate.stride(0), *head_layout(gate))
    return x, x.stride(0), *head_layout(x), *gate_layout


def _allocate(
    x: Tensor, gate: Tensor | None, group_size: int | None, round_from: int = 0
) -> tuple[Tensor, Tensor]:
    return empty_quantised(x, *_check(x, gate), group_size)


def _run(
    x: Tensor, gate: Tensor | None, group_size: int | None, round_from: int = 0
) -> tuple[Tensor, Tensor]:
    q, scale = _allocate(x, gate, group_size)
    launch(
        _gate_mul_quant,
        q,
        scale,
        None,
        *_layouts(x, gate),
        group_size or 0,
        round_from,
        shapes=None if group_size else _SHAPES,
    )
    return q, scale


def _allocate_static(x: Tensor, gate: Tensor | None, scale: Tensor) -> Tensor:
    check_scale("scale", scale, x)
    return x.new_empty(_check(x, gate), dtype=torch.float8_e4m3fn)


def _run_static(x: Tensor, gate: Tensor | None, scale: Tensor) -> Tensor:
    q = _allocate_static(x, gate, scale)
    launch(_gate_mul_quant, q, None, scale, *_layouts(x, gate), 0, 0, shapes=None)
    return q


def _allocate_nvfp4(x: Tensor, gate: Tensor | None, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    check_scale("global_scale", global_scale, x)
    return empty_nvfp4(x, *_check(x, gate))


def _run_nvfp4(x: Tensor, gate: Tensor | None, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    packed, scales = _allocate_nvfp4(x, gate, global_scale)
    launch(_gate_mul_quant, packed, scales, global_scale, *_layouts(x, gate), 0, 0, shapes=None)
    return packed, scales


_INPUTS = "Tensor x, Tensor? gate"
_op = define_producer(
    f"gate_mul_quant({_INPUTS}, int? group_size, int round_from=0) -> (Tensor, Tensor)", _run, _allocate
)
_static_op = define_producer(
    f"gate_mul_quant_static({_INPUTS}, Tensor scale) -> Tensor", _run_static, _allocate_static
)
_nvfp4_op = define_producer(
    f"gate_mul_quant_nvfp4({_INPUTS}, Tensor global_scale) -> (Tensor, Tensor)", _run_nvfp4, _allocate_nvfp4
)
