"""Residual add and RMSNorm, fused with FP8 quantisation. It scales by `offset + weight`, and Gemma's offset is 1."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from radiance_kernels.common.arithmetic import round_to, round_to_reference, widen
from radiance_kernels.common.checks import check_activation, check_partner, check_weight
from radiance_kernels.common.launch import await_inputs, launch
from radiance_kernels.common.registry import define_producer
from radiance_kernels.common.tiling import Shape
from radiance_kernels.producers.chunks import load_chunks, store_chunks
from radiance_kernels.producers.quantise import (
    empty_quantised,
    quantise_reference,
    store_per_group,
    store_per_token,
)
from radiance_kernels.producers.quantise_static import (
    STATIC,
    check_scale,
    quantise_static_reference,
    store_static,
)

_SHAPES = Shape(warps=8, vector=4), Shape(warps=8, vector=4)  # few tokens, many tokens


def add_rms_quant(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    *,
    group_size: int | None = None,
    round_from: int = 0,
    offset: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    """Quantise `rms_norm(x + residual) * (offset + weight)`. Returns `q, scale, new_residual`.

    `new_residual` is `x + residual`, or `x` itself if `residual` is None.
    """
    out = _op(x, residual, weight, eps, False, group_size, round_from, offset)
    return out[0], out[1], x if residual is None else out[2]


def add_rms_quant_y(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    *,
    group_size: int | None = None,
    round_from: int = 0,
    offset: int = 1,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`add_rms_quant` that also writes the unquantised activation. Returns `q, scale, new_residual, y`."""
    out = _op(x, residual, weight, eps, True, group_size, round_from, offset)
    return out[0], out[1], x if residual is None else out[2], out[-1]


def add_rms_plain(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, *, offset: int = 1
) -> tuple[Tensor, Tensor]:
    """For a linear that takes 16 bits, in an eager model. Returns `y, new_residual`."""
    size = _check(x, residual, weight)
    y, total = x.new_empty(size), None if residual is None else x.new_empty(size)
    launch(
        _add_rms_quant, y, None, total, None, *_inputs(x, residual), weight, eps, offset, 0, 0, shapes=_SHAPES
    )
    return y, x if total is None else total


def add_rms_plain_reference(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, *, offset: int = 1
) -> tuple[Tensor, Tensor]:
    """The torch twin of `add_rms_plain`."""
    *_, new_residual, y = add_rms_quant_y_reference(x, residual, weight, eps, offset=offset)
    return y, new_residual


def add_rms_static(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    scale: Tensor,
    write_y: bool = True,
    *,
    offset: int = 1,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """For a linear that takes FP8 with this one scale, in an eager model. Returns `q, new_residual, y`."""
    check_scale("scale", scale, x)
    size = _check(x, residual, weight)
    q = x.new_empty(size, dtype=torch.float8_e4m3fn)
    total, y = (x.new_empty(size) if wanted else None for wanted in (residual is not None, write_y))
    inputs = *_inputs(x, residual), weight, eps, offset
    launch(_add_rms_quant, q, scale, total, y, *inputs, STATIC.value, 0, shapes=_SHAPES)
    return q, x if total is None else total, y


def add_rms_static_reference(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    scale: Tensor,
    write_y: bool = True,
    *,
    offset: int = 1,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The torch twin of `add_rms_static`."""
    y, new_residual = add_rms_plain_reference(x, residual, weight, eps, offset=offset)
    return quantise_static_reference(y, scale), new_residual, y if write_y else None


def add_rms_quant_reference(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    *,
    group_size: int | None = None,
    round_from: int = 0,
    offset: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    """The torch twin of `add_rms_quant`."""
    out = add_rms_quant_y_reference(
        x, residual, weight, eps, group_size=group_size, round_from=round_from, offset=offset
    )
    return out[:3]


def add_rms_quant_y_reference(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    *,
    group_size: int | None = None,
    round_from: int = 0,
    offset: int = 1,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The torch twin of `add_rms_quant_y`. The norm sees the sum before it is rounded."""
    _check(x, residual, weight)
    total = x.float() if residual is None else x.float() + residual.float()
    normed = total * torch.rsqrt(total.square().mean(1, keepdim=True) + eps) * (offset + weight.float())
    q, scale = quantise_reference(round_to_reference(normed, x.dtype), group_size, round_from)
    return q, scale, x if residual is None else total.to(x.dtype), normed.to(x.dtype)


@triton.jit
def _add_and_max(sum_a: tl.tensor, max_a: tl.tensor, sum_b: tl.tensor, max_b: tl.tensor) -> tl.tuple:
    return sum_a + sum_b, tl.maximum(max_a, max_b)


@triton.jit
def _add_rms_quant(
    q: tl.tensor,
    scales: tl.tensor,
    new_residual: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    OFFSET: tl.constexpr,
    GROUP: tl.constexpr,
    ROUND_FROM: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    COUNT: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, CHUNK)
    weights = load_chunks(weight, columns, WIDTH, COUNT)
    await_inputs(PDL)
    totals = load_chunks(x + row * x_stride, columns, WIDTH, COUNT)
    if residual is not None:
        residuals = load_chunks(residual + row * residual_stride, columns, WIDTH, COUNT)
        sums: tl.tuple = ()
        for i in tl.static_range(COUNT):
            sums += (widen(totals[i], PTX) + widen(residuals[i], PTX),)
        totals = sums
        store_chunks(new_residual + row * WIDTH, columns, totals, WIDTH)

    # Scaling and rounding keep order, so the largest weighted value gives the largest normed one:
    # one reduction finds both the norm and the FP8 scale.
    squares = tl.zeros((CHUNK,), tl.float32)
    largest = tl.zeros((CHUNK,), tl.float32)
    weighted: tl.tuple = ()
    for i in tl.static_range(COUNT):
        total = widen(totals[i], PTX)
        weighted += (total * (OFFSET + widen(weights[i], PTX)),)
        squares += total * total
        largest = tl.maximum(largest, tl.abs(weighted[i]))
    if PTX and not GROUP and scales is not None:
        square_sum, peak = tl.reduce((squares, largest), 0, _add_and_max)
    else:  # the interpreter would run a custom reduction element by element
        square_sum, peak = tl.sum(squares, 0), tl.max(largest, 0)
    inverse = tl.rsqrt(square_sum * (1.0 / WIDTH) + tl.cast(eps, tl.float32))

    normed: tl.tuple = ()
    for i in tl.static_range(COUNT):
        normed += (round_to(weighted[i] * inverse, x.dtype.element_ty, PTX),)
    if scales is None:
        store_chunks(q + row * WIDTH, columns, normed, WIDTH)
    elif GROUP == STATIC:
        store_static(q + row * WIDTH, columns, normed, tl.load(scales), WIDTH)
    elif GROUP:
        store_per_group(q, scales, row, 0, normed, WIDTH, GROUP, ROUND_FROM, PTX)
    else:
        amax = round_to(peak * inverse, x.dtype.element_ty, PTX)
        store_per_token(q, scales, row, columns, normed, amax, WIDTH, PTX)
    if y is not None:
        store_chunks(y + row * WIDTH, columns, normed, WIDTH)


def _check(x: Tensor, residual: Tensor | None, weight: Tensor) -> tuple[int, int]:
    size = check_activation("x", x)
    if residual is not None:
        check_partner("residual", residual, x, size)
    if check_weight(weight, x) != size[1]:
        raise ValueError(f"weight has {weight.shape[0]} elements, but x has {size[1]} columns")
    return size


def _inputs(x: Tensor, residual: Tensor | None) -> tuple[Tensor, int, Tensor | None, int]:
    return x, x.stride(0), residual, 0 if residual is None else residual.stride(0)


def _allocate(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    write_y: bool,
    group_size: int | None,
    round_from: int = 0,
    offset: int = 1,
) -> list[Tensor]:
    """q and scale, then the new residual if there is an old one, then y if it is wanted."""
    size = _check(x, residual, weight)
    unquantised = [x.new_empty(size) for wanted in (residual is not None, write_y) if wanted]
    return [*empty_quantised(x, *size, group_size), *unquantised]


def _run(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    write_y: bool,
    group_size: int | None,
    round_from: int = 0,
    offset: int = 1,
) -> list[Tensor]:
    out = _allocate(x, residual, weight, eps, write_y, group_size)
    outputs = out[0], out[1], None if residual is None else out[2], out[-1] if write_y else None
    inputs = *_inputs(x, residual), weight, eps, offset
    launch(_add_rms_quant, *outputs, *inputs, group_size or 0, round_from, shapes=_SHAPES)
    return out


_op = define_producer(
    "add_rms_quant(Tensor x, Tensor? residual, Tensor weight, float eps, bool write_y, int? group_size,"
    " int round_from=0, int offset=1) -> Tensor[]",
    _run,
    _allocate,
)
