"""Gated DeltaNet's output norm (RMSNorm per head, then a gate), fused with FP8 quantisation."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from radiance_kernels.common.arithmetic import round_to, round_to_reference, sigmoid, widen
from radiance_kernels.common.checks import check_activation, check_partner, check_weight
from radiance_kernels.common.launch import await_inputs, launch
from radiance_kernels.common.tiling import Shape
from radiance_kernels.producers.chunks import column_offsets, head_layout, load_chunks
from radiance_kernels.producers.output import Output, Prepared, define_producer
from radiance_kernels.producers.quantise import store_quantised

_SHAPES = Shape(warps=32, vector=8), Shape(warps=16, vector=4)  # few tokens, many tokens


def gdn_norm_quant(
    x: Tensor, z: Tensor, weight: Tensor, eps: float, activation: str = "silu", **output: Any
) -> tuple[Any, ...]:
    """Quantise `rms_norm(x) * weight * activation(z)`, normalised over each head. Returns `q, scale`.

    `x` and `z` are [M, H * D] or [M, H, D], with D the length of `weight`. `q` is [M, H * D].
    `activation` is "silu", its other name "swish", or "sigmoid".
    """
    return tuple(_produce(x, z, weight, eps, activation, Output(**output)))


def gdn_norm_quant_reference(
    x: Tensor, z: Tensor, weight: Tensor, eps: float, activation: str = "silu", **output: Any
) -> tuple[Any, ...]:
    """The torch twin of `gdn_norm_quant`."""
    _check(x, z, weight, activation)
    heads = x.flatten(1).float().unflatten(1, (-1, len(weight)))
    normed = heads * torch.rsqrt(heads.square().mean(2, keepdim=True) + eps) * weight.float()
    gate = torch.sigmoid if activation == "sigmoid" else torch.nn.functional.silu
    return Output(**output).written(
        round_to_reference(normed.flatten(1) * gate(z.flatten(1).float()), x.dtype), x
    )


@triton.jit
def _head_squares(
    row_start: tl.tensor,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    HEAD: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
) -> tl.tensor:
    """The sum of squares of every head in a row, for head sizes that do not tile a chunk."""
    head = tl.arange(0, triton.next_power_of_2(WIDTH // DIM))[:, None]
    within = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    inside = (head < WIDTH // DIM) & (within < DIM)
    offsets = column_offsets(head * DIM + within, HEAD, HEAD_STRIDE)
    values = tl.load(row_start + offsets, inside, 0.0).to(tl.float32)
    return tl.sum(values * values, 1)


@triton.jit
def _gdn_norm_quant(
    q: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    z: tl.tensor,
    z_stride: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    X_HEAD: tl.constexpr,
    X_HEAD_STRIDE: tl.constexpr,
    Z_HEAD: tl.constexpr,
    Z_HEAD_STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    SILU: tl.constexpr,
    GROUP: tl.constexpr,
    ROUND_FROM: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    COUNT: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * (CHUNK * COUNT)
    columns = first + tl.arange(0, CHUNK)
    eps = tl.cast(eps, tl.float32)
    gain = tl.load(weight + columns % DIM)
    await_inputs(PDL)
    xs = load_chunks(x + row * x_stride, columns, WIDTH, COUNT, X_HEAD, X_HEAD_STRIDE)
    zs = load_chunks(z + row * z_stride, columns, WIDTH, COUNT, Z_HEAD, Z_HEAD_STRIDE)
    if CHUNK % DIM:
        inverses = tl.rsqrt(_head_squares(x + row * x_stride, WIDTH, DIM, X_HEAD, X_HEAD_STRIDE) / DIM + eps)
    gated: tl.tuple = ()
    for i in tl.static_range(COUNT):
        values = widen(xs[i], PTX)
        if CHUNK % DIM:
            at = tl.minimum(columns + i * CHUNK, WIDTH - 1)
            normed = values * tl.gather(inverses, at // DIM, 0)
            gain = tl.load(weight + at % DIM)
        else:
            heads = values.reshape(CHUNK // DIM, DIM)
            inverse = tl.rsqrt(tl.sum(heads * heads, 1) * (1.0 / DIM) + eps)
            normed = (heads * inverse[:, None]).reshape(CHUNK)
        logits = widen(zs[i], PTX)
        gate = sigmoid(logits, PTX)
        if SILU:
            gate *= logits
        gated += (round_to(normed * widen(gain, PTX) * gate, xs[i].dtype, PTX),)
    store_quantised(q, scales, row, first, gated, WIDTH, GROUP, ROUND_FROM, PTX)


def _check(x: Tensor, z: Tensor, weight: Tensor, activation: str) -> tuple[int, int]:
    if activation not in ("silu", "swish", "sigmoid"):
        raise ValueError(f"activation must be 'silu', 'swish' or 'sigmoid', not {activation!r}")
    size = check_activation("x", x, heads=True)
    check_partner("z", z, x, size, heads=True)
    head_dim = check_weight(weight, x)
    if size[1] % head_dim or (x.dim() == 3 and x.shape[2] != head_dim):
        raise ValueError(
            f"x of shape {list(x.shape)} does not consist of heads of weight's length, {head_dim}"
        )
    return size


def _prepare(x: Tensor, z: Tensor, weight: Tensor, eps: float, activation: str, output: Output) -> Prepared:
    q, scale = output.empty(x, _check(x, z, weight, activation))

    def run() -> None:
        inputs = x, x.stride(0), z, z.stride(0), weight, eps
        constants = (
            *head_layout(x),
            *head_layout(z),
            weight.shape[0],
            activation != "sigmoid",
            *output.constants,
        )
        launch(
            _gdn_norm_quant,
            q,
            scale,
            *inputs,
            *constants,
            shapes=_SHAPES if output.needs_whole_rows else None,
        )

    return [q, scale], run


_produce = define_producer(
    "gdn_norm_quant", "Tensor x, Tensor z, Tensor weight, float eps, str activation", _prepare
)
