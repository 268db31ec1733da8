"""Decodes the layout in plain Triton. NVIDIA cards run `instructions`, and all others plain arithmetic.

Words have the shape [tile, 64 columns, r, t, 16 columns]. Triton decodes each in the thread that needs it only while
all that goes into a weight is a constant or a load inside the loop, and none is of single bytes.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from radiance_kernels.common.launch import target_of
from radiance_kernels.formats.w4a16 import instructions
from radiance_kernels.formats.w4a16.layout import Weights
from radiance_kernels.gemm.fragments import as_matrix, halves
from radiance_kernels.loading.nvfp4 import e2m1_as_half

_REGISTERS = tl.constexpr((tl.int32,) * 4)
_INT4_BF16, _INT4_FP16 = (tl.constexpr(instructions.int4(is_bf16, by_fma=True)) for is_bf16 in (True, False))
_FP4_BF16, _FP4_FP16 = (tl.constexpr(instructions.nvfp4(is_bf16, by_fma=True)) for is_bf16 in (True, False))


def planes(weights: Weights) -> tuple[Any, ...]:
    """The decoder's arguments. Scales are viewed as two to an element, and zero points as four."""
    scales = weights.scales.view(-1).view(torch.int32 if weights.row_scale is None else torch.int16)
    zeros = None if weights.zeros is None else weights.zeros.view(-1).view(torch.int32)
    return (
        weights.codes,
        scales,
        zeros,
        tl.constexpr(weights.group),
        tl.constexpr(target_of(scales.device).ptx),
    )


@triton.jit
def _load(
    plane: tl.tensor,
    source: tl.tuple,
    tile: tl.tensor,
    start: tl.tensor,
    DEPTH: tl.constexpr,
    SPAN: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> tl.tensor:
    """Loads one step of codes, scales or zero points. A tile has `ENTRIES` for each `SPAN` columns."""
    at, length = start // SPAN * ENTRIES, source.depth // SPAN * ENTRIES
    at += tl.arange(0, DEPTH // SPAN * ENTRIES)[None, :]
    return tl.load(plane + tile * length + at, source.whole | (at < length), 0).to(tl.int32)


@triton.jit
def _pairs(
    plane: tl.tensor,
    source: tl.tuple,
    tile: tl.tensor,
    start: tl.tensor,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """For each word of codes, the entry that it needs."""
    TILES: tl.constexpr = tile.shape[0]
    SPAN: tl.constexpr = GROUP if GROUP > 64 else 64
    pairs = _load(plane, source, tile, start, DEPTH, SPAN, 8 * SPAN // GROUP)
    pairs = pairs.reshape(TILES, DEPTH // SPAN, 1, 8, 1, SPAN // GROUP, 1)
    pairs = pairs.broadcast_to(TILES, DEPTH // SPAN, SPAN // 64, 8, 4, SPAN // GROUP, 4 * GROUP // SPAN)
    return pairs.reshape(TILES, DEPTH // 64, 8, 4, 4)


@triton.jit
def _zeros(source: tl.tuple, tile: tl.tensor, start: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    """For each word of codes, its two zero points. Masks choose an entry's byte, because no index may be computed."""
    pair, length = tl.arange(0, DEPTH // 4)[None, :], source.depth // 16
    at = start // 16 + pair // 4
    entries, inside = source.parts[2] + tile * length + at, source.whole | (at < length)
    pairs = tl.load(entries, inside & (pair % 4 == 0), 0)
    for byte in tl.static_range(1, 4):
        pairs |= tl.load(entries, inside & (pair % 4 == byte), 0) >> 8 * byte
    pairs = (pairs & 0xFF).reshape(tile.shape[0], DEPTH // 64, 8, 1, 2, 1)
    return pairs.broadcast_to(tile.shape[0], DEPTH // 64, 8, 4, 2, 2).reshape(
        tile.shape[0], DEPTH // 64, 8, 4, 4
    )


@triton.jit
def _by_instructions(words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if zeros is None:
        FP4: tl.constexpr = _FP4_BF16 if tl.bfloat16 == DTYPE else _FP4_FP16
        held = tl.inline_asm_elementwise(FP4, "=r,=r,=r,=r,r,r", [words, scales], _REGISTERS, True, 1)
    else:
        INT4: tl.constexpr = _INT4_BF16 if tl.bfloat16 == DTYPE else _INT4_FP16
        held = tl.inline_asm_elementwise(
            INT4, "=r,=r,=r,=r,r,r,r", [words, scales, zeros], _REGISTERS, True, 1
        )
    return as_matrix(
        halves(held[0], DTYPE), halves(held[1], DTYPE), halves(held[2], DTYPE), halves(held[3], DTYPE)
    )


@triton.jit
def _register(
    words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, AT: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    codes = tl.join(words >> 4 * AT, words >> 4 * AT + 16)
    if zeros is None:
        scale = ((scales >> AT % 2 * 8 & 0xFF) << 7).to(tl.int16).to(tl.float16, bitcast=True)
        values = e2m1_as_half(codes)
    else:
        scale = (scales >> AT % 2 * 16).to(tl.int16).to(DTYPE, bitcast=True)
        values = (codes & 15) - (zeros >> AT % 2 * 4 & 15)[:, :, :, :, :, None]
    return (values.to(tl.float32) * scale.to(tl.float32)[:, :, :, :, :, None]).to(DTYPE)


@triton.jit
def begin(source: tl.tuple, first_row: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    return (tl.minimum(first_row // 16 + tl.arange(0, ROWS // 16)[:, None], (source.rows - 1) // 16),)


@triton.jit
def decode(
    source: tl.tuple,
    held: tl.tuple,
    start: tl.tensor,
    DEPTH: tl.constexpr,
    DTYPE: tl.constexpr,
    REST: tl.constexpr,
) -> tl.tensor:
    """Without the scale that FP4 has for each row."""
    tile = held[0]
    words = _load(source.parts[0], source, tile, start, DEPTH, 64, 128).reshape(
        tile.shape[0], DEPTH // 64, 8, 4, 4
    )
    scales = _pairs(source.parts[1], source, tile, start, DEPTH, source.parts[3])
    if source.row_scale is not None:
        zeros = None
    elif source.parts[2] is not None:
        zeros = _zeros(source, tile, start, DEPTH)
    else:
        zeros = tl.full(words.shape, 0x88, tl.int32)
    if source.parts[4]:
        weights = _by_instructions(words, scales, zeros, DTYPE)
    else:
        weights = as_matrix(
            _register(words, scales, zeros, 0, DTYPE),
            _register(words, scales, zeros, 1, DTYPE),
            _register(words, scales, zeros, 2, DTYPE),
            _register(words, scales, zeros, 3, DTYPE),
        )
    return weights
