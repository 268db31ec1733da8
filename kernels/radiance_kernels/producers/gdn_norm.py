"""Gated DeltaNet's output norm (RMSNorm per head, then a gate), fused with FP8 quantisation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from radiance_kernels.common.arithmetic import round_to, round_to_reference, sigmoid, widen
from radiance_kernels.common.checks import check_activation, check_partner, check_weight
from radiance_kernels.common.launch import await_inputs, launch
from radiance_kernels.common.registry import define_producer
from radiance_kernels.common.tiling import Shape
from radiance_kernels.producers.chunks import column_offsets, head_layout, load_chunks
from radiance_kernels.producers.quantise import empty_quantised, quantise_reference, store_quantised
from radiance_kernels.producers.quantise_static import (
    STATIC,
    check_scale,
    quantise_static_reference,
    store_static,
)

_SHAPES = Shape(warps=32, vector=8), Shape(warps=16, vector=4)  # few tokens, many tokens


def gdn_norm_quant(
    x: Tensor,
    z: Tensor,
    weight: Tensor,
    eps: float,
    activation: str = "silu",
    *,
    group_size: int | None = None,
    round_from: int = 0,
) -> tuple[Tensor, Tensor]:
    """Quantise `rms_norm(x) * weight * activation(z)`, normalised over each head. Returns `q, scale`.

    `x` and `z` are [M, H * D] or [M, H, D], with D the length of `weight`. `q` is [M, H * D].
    `activation` is "silu", its other name "swish", or "sigmoid".
    """
    return _op(x, z, weight, eps, activation, group_size, round_from)


def gdn_norm_quant_reference(
    x: Tensor,
    z: Tensor,
    weight: Tensor,
    eps: float,
    activation: str = "silu",
    *,
    group_size: int | None = None,
    round_from: int = 0,
) -> tuple[Tensor, Tensor]:
    """The torch twin of `gdn_norm_quant`."""
    return quantise_reference(_gated(x, z, weight, eps, activation), group_size, round_from)


def gdn_norm_plain(x: Tensor, z: Tensor, weight: Tensor, eps: float, activation: str = "silu") -> Tensor:
    """For a linear that takes 16 bits, in an eager model."""
    y = x.new_empty(_check(x, z, weight, activation))
    launch(_gdn_norm_quant, y, None, *_inputs(x, z, weight, eps, activation), 0, 0, shapes=None)
    return y


def gdn_norm_plain_reference(
    x: Tensor, z: Tensor, weight: Tensor, eps: float, activation: str = "silu"
) -> Tensor:
    """The torch twin of `gdn_norm_plain`."""
    return _gated(x, z, weight, eps, activation).to(x.dtype)


def _gated(x: Tensor, z: Tensor, weight: Tensor, eps: float, activation: str) -> Tensor:
    _check(x, z, weight, activation)
    heads = x.flatten(1).float().unflatten(1, (-1, len(weight)))
    normed = heads * torch.rsqrt(heads.square().mean(2, keepdim=True) + eps) * weight.float()
    gate = torch.sigmoid if activation == "sigmoid" else torch.nn.functional.silu
    return round_to_reference(normed.flatten(1) * gate(z.flatten(1).float()), x.dtype)


def gdn_norm_static(
    x: Tensor, z: Tensor, weight: Tensor, eps: float, activation: str, scale: Tensor
) -> Tensor:
    """For a linear that takes FP8 with this one scale, in an eager model."""
    check_scale("scale", scale, x)
    q = x.new_empty(_check(x, z, weight, activation), dtype=torch.float8_e4m3fn)
    launch(_gdn_norm_quant, q, scale, *_inputs(x, z, weight, eps, activation), STATIC.value, 0, shapes=None)
    return q


def gdn_norm_static_reference(
    x: Tensor, z: Tensor, weight: Tensor, eps: float, activation: str, scale: Tensor
) -> Tensor:
    """The torch twin of `gdn_norm_static`."""
    return quantise_static_reference(_gated(x, z, weight, eps, activation), scale)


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
    if GROUP == STATIC:
        store_static(q + row * WIDTH, columns, gated, tl.load(scales), WIDTH)
    else:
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


def _inputs(x: Tensor, z: Tensor, weight: Tensor, eps: float, activation: str) -> tuple[object, ...]:
    layouts = *head_layout(x), *head_layout(z)
    return x, x.stride(0), z, z.stride(0), weight, eps, *layouts, weight.shape[0], activation != "sigmoid"


def _allocate(
    x: Tensor,
    z: Tensor,
    weight: Tensor,
    eps: float,
    activation: str,
    group_size: int | None,
    round_from: int = 0,
) -> tuple[Tensor, Tensor]:
    return empty_quantised(x, *_check(x, z, weight, activation), group_size)


def _run(
    x: Tensor,
    z: Tensor,
    weight: Tensor,
    eps: float,
    activation: str,
    group_size: int | None,
    round_from: int = 0,
) -> tuple[Tensor, Tensor]:
    q, scale = _allocate(x, z, weight, eps, activation, group_size)
    inputs, scheme = _inputs(x, z, weight, eps, activation), (group_size or 0, round_from)
    launch(_gdn_norm_quant, q, scale, *inputs, *scheme, shapes=None if group_size else _SHAPES)
    return q, scale


_op = define_producer(
    "gdn_norm_quant(Tensor x, Tensor z, Tensor weight, float eps, str activation, int? group_size, int round_from=0)"
    " -> (Tensor, Tensor)",
    _run,
    _allocate,
)
