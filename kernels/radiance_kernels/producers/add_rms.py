"""Residual add and RMSNorm, fused with FP8 quantisation. It scales by `offset + weight`, and Gemma's offset is 1."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from radiance_kernels.common.arithmetic import round_to, round_to_reference, widen
from radiance_kernels.common.checks import check_activation, check_partner, check_weight
from radiance_kernels.common.launch import await_inputs, launch
from radiance_kernels.common.tiling import Shape
from radiance_kernels.producers.chunks import load_chunks, store_chunks
from radiance_kernels.producers.output import Output, Prepared, define_producer
from radiance_kernels.producers.quantise import (
    store_per_group,
    store_per_token,
)
from radiance_kernels.producers.quantise_static import (
    STATIC,
    store_static,
)

_SHAPES = Shape(warps=8, vector=4), Shape(warps=8, vector=4)  # few tokens, many tokens


class Terms(NamedTuple):
    """The weighted results of each token's experts, both contiguous."""

    parts: Tensor  # [M, terms, K]
    ids: Tensor  # int32 [M, any]. A token whose first is negative is padding, and its sum is zero.


def add_rms_quant(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    *,
    offset: int = 1,
    keep: bool = False,
    terms: Terms | None = None,
    **output: Any,
) -> tuple[Any, ...]:
    """Quantise `rms_norm(x + residual) * (offset + weight)`. Returns `q, scale, new_residual`.

    `new_residual` is `x + residual`, or `x` itself if `residual` is None. With `keep`, `y` follows in 16 bits.
    With `terms`, which are for eager code, `x` is an output: their sum, in their order.
    """
    inputs = x, residual, weight, eps, offset, keep, Output(**output)
    if terms is None:
        q, scale, *further = _produce(*inputs)
    else:
        (q, scale, *further), run = _prepare(*inputs, terms)
        run()
    return (q, scale, x, *further) if residual is None else (q, scale, *further)


def add_rms_quant_reference(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    *,
    offset: int = 1,
    keep: bool = False,
    terms: Terms | None = None,
    **output: Any,
) -> tuple[Any, ...]:
    """The torch twin of `add_rms_quant`. The norm sees the sum before it is rounded."""
    _check(x, residual, weight)
    if terms is not None:
        x.copy_(sum(terms.parts.unbind(1), torch.zeros_like(x).float()).where(terms.ids[:, :1] >= 0, 0))
    total = x.float() if residual is None else x.float() + residual.float()
    normed = total * torch.rsqrt(total.square().mean(1, keepdim=True) + eps) * (offset + weight.float())
    q, scale = Output(**output).written(round_to_reference(normed, x.dtype), x)
    return q, scale, x if residual is None else total.to(x.dtype), *[normed.to(x.dtype)] * keep


@triton.jit
def _add_and_max(sum_a: tl.tensor, max_a: tl.tensor, sum_b: tl.tensor, max_b: tl.tensor) -> tl.tuple:
    return sum_a + sum_b, tl.maximum(max_a, max_b)


@triton.jit
def _add_up(
    parts: tl.tensor,
    ids: tl.tensor,
    row: tl.tensor,
    columns: tl.tensor,
    TERMS: tl.constexpr,
    IDS: tl.constexpr,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tuple:
    live = tl.load(ids + row * IDS) >= 0
    sums: tl.tuple = ()
    for i in tl.static_range(COUNT):
        at, total = columns + i * columns.shape[0], tl.zeros(columns.shape, tl.float32)
        for term in tl.static_range(TERMS):
            total += tl.load(parts + (row * TERMS + term) * WIDTH + at, at < WIDTH, 0.0).to(tl.float32)
        sums += (tl.where(live, total, 0.0).to(parts.dtype.element_ty),)
    return sums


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
    terms: tl.tuple,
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
    if terms is None:
        totals = load_chunks(x + row * x_stride, columns, WIDTH, COUNT)
    else:
        totals = _add_up(terms[0], terms[1], row, columns, terms[2], terms[3], WIDTH, COUNT)
        store_chunks(x + row * x_stride, columns, totals, WIDTH)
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


def _prepare(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    offset: int,
    keep: bool,
    output: Output,
    terms: Terms | None = None,
) -> Prepared:
    size = _check(x, residual, weight)
    q, scale = output.empty(x, size)
    total, y = (x.new_empty(size) if wanted else None for wanted in (residual is not None, keep))

    def run() -> None:
        inputs = x, x.stride(0), residual, 0 if residual is None else residual.stride(0), weight, eps
        added = terms and (*terms, *(tl.constexpr(each.shape[1]) for each in terms))
        launch(_add_rms_quant, q, scale, total, y, *inputs, added, offset, *output.constants, shapes=_SHAPES)

    return [q, scale, *(each for each in (total, y) if each is not None)], run


_produce = define_producer(
    "add_rms_quant", "Tensor x, Tensor? residual, Tensor weight, float eps, int offset, bool keep", _prepare
)
