"""The dense GEMM in plain Triton, for every card and every format. The grouped one shares its loop."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from radiance_kernels.common.support import interpreting
from radiance_kernels.gemm.matrix import BLOCK, Matrix, Tiles

_FEW_TOKENS = 16
_BLOCK = tl.constexpr(BLOCK)
TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float8_e4m3fn: tl.float8e4nv}


class Source(NamedTuple):
    """A matrix as the kernels take it."""

    parts: tuple[Any, ...]
    row_scale: Tensor | None
    block_scale: Tensor | None
    scale_stride: int
    rows: int
    depth: int

    @classmethod
    def of(cls, matrix: Matrix, tiles: Tiles) -> "Source":
        scale = tiles.scale
        by_row, by_block = (None, scale) if scale is not None and scale.dim() == 2 else (scale, None)
        return cls(
            tiles.parts, by_row, by_block, 0 if scale is None else scale.stride(0), matrix.rows, matrix.depth
        )


@triton.jit
def _as(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return values if values.dtype == DTYPE else values.to(tl.float32).to(DTYPE)


@triton.jit
def product(
    starts: tl.tensor,
    live: tl.tensor,
    block_scales: tl.tuple,
    source: tl.tuple,
    first_row: tl.tensor,
    DECODE: tl.constexpr,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """The tokens at `starts`, a column, times `ROWS` rows. `block_scales` has the tokens' first, and a stride."""
    # vLLM quantises a float32 activation straight to FP8, so one may lie beyond float16's range.
    SHRINKS: tl.constexpr = starts.dtype.element_ty == tl.float32 and tl.float16 == DTYPE
    row = first_row + tl.arange(0, ROWS)[None, :]
    total = tl.zeros((starts.shape[0], ROWS), tl.float32)
    for start in range(0, source.depth, DEPTH):
        column = start + tl.arange(0, DEPTH)[None, :]
        values = tl.load(starts + column, live & (column < source.depth), 0.0)
        if SHRINKS:
            excess = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True) * 2.0**-15, 1.0)
            values /= excess
        weights = DECODE(source.parts, first_row, start, source.rows, source.depth, ROWS, DEPTH)
        part = tl.dot(_as(values, DTYPE), _as(weights, DTYPE).T)
        if SHRINKS:
            part *= excess
        if block_scales is not None:
            part *= tl.load(block_scales[0] + start // _BLOCK * block_scales[1], live, 0.0)
        if source.block_scale is not None:
            at = row // _BLOCK * source.scale_stride + start // _BLOCK
            part *= tl.load(source.block_scale + at, row < source.rows, 0.0)
        total += part
    if source.row_scale is not None:
        total *= tl.load(source.row_scale + row * source.scale_stride, row < source.rows, 0.0)
    return total


@triton.jit(do_not_specialize=["token_stride", "block_stride", "tokens"])
def dense_dot(
    out: tl.tensor,
    x: tl.tensor,
    token_scale: tl.tensor,
    token_stride: tl.tensor,
    block_stride: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    source: tl.tuple,
    DECODE: tl.constexpr,
    DTYPE: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    first_row, starts, live = tl.program_id(1).to(tl.int64) * ROWS, x + token * source.depth, token < tokens
    if source.block_scale is not None:
        scales = (token_scale + token * token_stride, block_stride)
        total = product(starts, live, scales, source, first_row, DECODE, DTYPE, ROWS, DEPTH)
    else:
        total = product(starts, live, None, source, first_row, DECODE, DTYPE, ROWS, DEPTH)
        if token_scale is not None:
            total *= tl.load(token_scale + token * token_stride, live, 0.0)
    row = first_row + tl.arange(0, ROWS)[None, :]
    if bias is not None:
        total += tl.load(bias + row, row < source.rows, 0.0).to(tl.float32)
    tl.store(out + token * source.rows + row, total.to(out.dtype.element_ty), live & (row < source.rows))


class Portable:
    def __init__(self, matrix: Matrix) -> None:
        self._tiles = matrix.tiles()
        self._source = Source.of(matrix, self._tiles)

    def __call__(self, out: Tensor, x: Tensor, scale: Tensor | None, bias: Tensor | None) -> None:
        (tokens, rows), tiles = out.shape, self._tiles
        columns, (height, depth) = (_FEW_TOKENS, tiles.few) if tokens <= _FEW_TOKENS else (64, tiles.many)
        if interpreting() and rows >= 128:  # the interpreter's time goes by operations, not by elements
            height = min(1024, triton.next_power_of_2(rows))
        strides = (0, 0) if scale is None else scale.stride()
        tile = {"TOKENS": columns, "ROWS": height, "DEPTH": depth, "DTYPE": TYPES[tiles.dtype or x.dtype]}
        options = {"DECODE": tiles.decode, "num_warps": tiles.warps, "num_stages": tiles.stages}
        dense_dot[triton.cdiv(tokens, columns), triton.cdiv(rows, height)](
            out, x, scale, *strides, bias, tokens, self._source, **tile, **options
        )
