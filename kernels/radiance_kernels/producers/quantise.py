"""The step that ends every fused producer: dynamic FP8 quantisation, per token or per 128 columns.

In a call with at least `round_from` tokens, the scales of groups are rounded up to powers of two, as vLLM rounds
them for DeepGEMM. Zero means never.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from radiance_kernels.common.arithmetic import divide
from radiance_kernels.producers.chunks import store_chunks
from radiance_kernels.producers.quantise_static import STATIC, store_static

GROUP_SIZE = 128

# scale = max(amax, floor) / 448. The floors are vLLM's; they keep the scale of a zero row positive.
_FP8_MAX = tl.constexpr(448.0)
_TOKEN_FLOOR = tl.constexpr(1 / 512)
_GROUP_FLOOR = tl.constexpr(1e-10)


def empty_quantised(like: Tensor, tokens: int, width: int, group_size: int | None) -> tuple[Tensor, Tensor]:
    """Allocate codes and scales. Group scales are column-major, as CUTLASS reads them."""
    if group_size is None:
        scale = like.new_empty((tokens, 1), dtype=torch.float32)
    elif group_size != GROUP_SIZE:
        raise ValueError(f"group_size must be None or {GROUP_SIZE}, not {group_size}")
    elif width % group_size:
        raise ValueError(f"group_size={group_size} needs a width that is a multiple of it, not {width}")
    else:
        scale = like.new_empty_strided((tokens, width // group_size), (1, tokens), dtype=torch.float32)
    return like.new_empty((tokens, width), dtype=torch.float8_e4m3fn), scale


def quantise_reference(y: Tensor, group_size: int | None, round_from: int = 0) -> tuple[Tensor, Tensor]:
    """Quantise the [M, K] activation `y` in torch."""
    tokens, width = y.shape
    q, scale = empty_quantised(y, tokens, width, group_size)
    groups = y.float().unflatten(1, (scale.shape[1], group_size or width))
    floor = _GROUP_FLOOR if group_size else _TOKEN_FLOOR
    amax = groups.abs().amax(2).clamp(min=floor.value)
    # On a GPU, torch turns division by a Python number into a multiplication.
    scale.copy_(amax / torch.full_like(amax, _FP8_MAX.value))
    if group_size and 0 < round_from <= tokens:
        fraction, exponent = torch.frexp(scale.clamp(min=floor.value))
        scale.copy_(torch.ldexp(torch.where(fraction == 0.5, fraction, fraction.ceil()), exponent))
    q.copy_((groups / scale[:, :, None]).clamp(-_FP8_MAX.value, _FP8_MAX.value).flatten(1))
    return q, scale


@triton.jit
def _scale_for(amax: tl.tensor, FLOOR: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    return divide(tl.maximum(amax, FLOOR), tl.cast(_FP8_MAX, tl.float32), PTX)


@triton.jit
def group_scale(amax: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    return _scale_for(amax, _GROUP_FLOOR, PTX)


@triton.jit
def store_per_token(
    q: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    columns: tl.tensor,
    chunks: tl.tuple,
    amax: tl.tensor,
    WIDTH: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """Quantise chunks of a row whose largest magnitude is `amax`. No quotient can round above 448."""
    scale = _scale_for(amax, _TOKEN_FLOOR, PTX)
    tl.store(scales + row, scale)
    for i in tl.static_range(len(chunks)):
        at = columns + i * columns.shape[0]
        codes = divide(chunks[i], scale, PTX).to(tl.float8e4nv)
        tl.store(q + row * WIDTH + at, codes, at < WIDTH)


@triton.jit
def store_per_group(
    q: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    chunks: tl.tuple,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    ROUND_FROM: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """Quantise chunks that start at column `first`. The grid's first axis must count the tokens."""
    GROUPS: tl.constexpr = chunks[0].shape[0] // GROUP
    for i in tl.static_range(len(chunks)):
        values = chunks[i].reshape(GROUPS, GROUP)
        scale = group_scale(tl.max(tl.abs(values), 1), PTX)
        if ROUND_FROM:
            bits = tl.maximum(scale, _GROUP_FLOOR).to(tl.int32, bitcast=True)
            power = ((bits + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
            scale = tl.where(tl.num_programs(0) >= ROUND_FROM, power, scale)
        codes = divide(values, scale[:, None], PTX).to(tl.float8e4nv).reshape(GROUPS * GROUP)
        at = first + i * GROUPS * GROUP + tl.arange(0, GROUPS * GROUP)
        tl.store(q + row * WIDTH + at, codes, at < WIDTH)
        group = first // GROUP + i * GROUPS + tl.arange(0, GROUPS)
        tl.store(scales + group.to(tl.int64) * tl.num_programs(0) + row, scale, group < WIDTH // GROUP)


@triton.jit
def store_quantised(
    q: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    chunks: tl.tuple,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    ROUND_FROM: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """Quantise per `GROUP` columns, or with `GROUP` 0 per token: `chunks` must then be the whole row.

    Without `scales`, `q` has 16 bits and gets the values as they are. With `GROUP` `STATIC`, `scales` is given.
    """
    if scales is None:
        store_chunks(q + row * WIDTH, first + tl.arange(0, chunks[0].shape[0]), chunks, WIDTH)
    elif GROUP == STATIC:
        store_static(
            q + row * WIDTH, first + tl.arange(0, chunks[0].shape[0]), chunks, tl.load(scales), WIDTH
        )
    elif GROUP:
        store_per_group(q, scales, row, first, chunks, WIDTH, GROUP, ROUND_FROM, PTX)
    else:
        largest = tl.abs(chunks[0])
        for i in tl.static_range(1, len(chunks)):
            largest = tl.maximum(largest, tl.abs(chunks[i]))
        columns = first + tl.arange(0, largest.shape[0])
        # Magnitudes are ordered like their bits, and a warp reduces integers in one instruction.
        amax = tl.max(largest.to(tl.int32, bitcast=True), 0).to(tl.float32, bitcast=True)
        store_per_token(q, scales, row, columns, chunks, amax, WIDTH, PTX)
