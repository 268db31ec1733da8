"""DFlash2's convolution along the tokens of a block, whose taps differ for each token and group of channels."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from radiance_kernels.common.arithmetic import round_to, round_to_reference, widen
from radiance_kernels.common.checks import check_activation
from radiance_kernels.common.launch import await_inputs, launch
from radiance_kernels.common.tiling import Shape
from radiance_kernels.producers.chunks import load_chunks
from radiance_kernels.producers.output import Output, Prepared, define_producer
from radiance_kernels.producers.quantise import store_quantised

_SHAPES = Shape(warps=8, vector=4), Shape(warps=8, vector=4)  # few tokens, many tokens


def grouped_conv_quant(x: Tensor, delta: Tensor, base: Tensor, block: int, **output: Any) -> tuple[Any, ...]:
    """`delta` is [M, taps, groups] and `base` [taps, K]. Each `block` tokens are convolved by themselves.

    Returns `q, scale`.
    """
    return tuple(_produce(x, delta, base, block, Output(**output)))


def grouped_conv_quant_reference(
    x: Tensor, delta: Tensor, base: Tensor, block: int, **output: Any
) -> tuple[Any, ...]:
    """The torch twin of `grouped_conv_quant`."""
    tokens, width = _check(x, delta, base)
    token, tap = torch.arange(tokens, device=x.device)[:, None], torch.arange(len(base), device=x.device)
    taps = base.float() + delta.repeat_interleave(width // delta.shape[2], 2)
    terms = (taps * x[(token - tap).clamp(min=0)]).where((token % block >= tap)[:, :, None], 0)
    return Output(**output).written(round_to_reference(terms.sum(1), x.dtype), x)


@triton.jit
def _grouped_conv(
    q: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    delta: tl.tensor,
    delta_strides: tl.tuple,
    base: tl.tensor,
    TAPS: tl.constexpr,
    SHARING: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    ROUND_FROM: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    COUNT: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`SHARING` channels have one entry of `delta`."""
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * (CHUNK * COUNT)
    columns = first + tl.arange(0, CHUNK)
    bases: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        bases += (load_chunks(base + tap * WIDTH, columns, WIDTH, COUNT),)
    await_inputs(PDL)
    results: tl.tuple = ()
    for i in tl.static_range(COUNT):
        at, total = columns + i * CHUNK, tl.zeros((CHUNK,), tl.float32)
        for tap in tl.static_range(TAPS):
            exists = (at < WIDTH) & (row % BLOCK >= tap)
            own = tl.load(
                delta + row * delta_strides[0] + tap * delta_strides[1] + at // SHARING, exists, 0.0
            )
            earlier = tl.load(x + (row - tap) * x_stride + at, exists, 0.0)
            total += (widen(bases[tap][i], PTX) + widen(own, PTX)) * widen(earlier, PTX)
        results += (round_to(total, x.dtype.element_ty, PTX),)
    store_quantised(q, scales, row, first, results, WIDTH, GROUP, ROUND_FROM, PTX)


def _check(x: Tensor, delta: Tensor, base: Tensor) -> tuple[int, int]:
    tokens, width = check_activation("x", x)
    if base.dim() != 2 or base.shape[1] != width or not base.is_contiguous():
        raise ValueError(f"base must be a contiguous [taps, {width}], not {list(base.shape)}")
    check_activation("delta", delta, heads=True)
    if delta.shape[:-1] != (tokens, len(base)) or width % delta.shape[2]:
        raise ValueError(
            f"delta must be [{tokens}, {len(base)}, a divisor of {width}], not {list(delta.shape)}"
        )
    return tokens, width


def _prepare(x: Tensor, delta: Tensor, base: Tensor, block: int, output: Output) -> Prepared:
    q, scale = output.empty(x, _check(x, delta, base))

    def run() -> None:
        inputs = x, x.stride(0), delta, delta.stride()[:2], base
        constants = len(base), x.shape[1] // delta.shape[2], block, *output.constants
        launch(
            _grouped_conv, q, scale, *inputs, *constants, shapes=_SHAPES if output.needs_whole_rows else None
        )

    return [q, scale], run


_produce = define_producer("grouped_conv_quant", "Tensor x, Tensor delta, Tensor base, int block", _prepare)
