"""The 4-bit GEMM in plain Triton. It reads the same layout as the Hopper decoders, and forms the same weights."""

import triton
import triton.language as tl
from torch import Tensor

from radiance_kernels.common.support import interpreting
from radiance_kernels.gemm.w4a16.layout import ZERO_GROUP, Weights
from radiance_kernels.loading.nvfp4 import e2m1_as_half

_FEW_TOKENS = 16
_INTERPRETED_ROWS = 128
_ZERO_GROUP = tl.constexpr(ZERO_GROUP)


@triton.jit
def _load_codes(
    codes: tl.tensor,
    first_row: tl.tensor,
    start: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[ROWS, DEPTH]. Each code is in the lowest nibble, with others above it."""
    tile = first_row + tl.arange(0, ROWS // 16)[:, None] * 16
    word = start * 2 + tl.arange(0, DEPTH * 2)[None, :]
    words = tl.load(codes + tile * (depth // 8) + word, (tile < rows) & (word < depth * 2), 0)
    nibbles = (words[:, :, None] >> 4 * tl.arange(0, 8)).reshape(ROWS // 16, DEPTH // 64, 8, 4, 4, 2, 2, 2)
    return nibbles.permute(0, 7, 2, 1, 4, 6, 3, 5).reshape(ROWS, DEPTH)


@triton.jit
def _locate(
    row: tl.tensor, start: tl.tensor, depth: tl.tensor, DEPTH: tl.constexpr, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where a plane of pairs has the value for each row and group, and whether the group exists."""
    IN_SPAN: tl.constexpr = 64 // GROUP if GROUP < 64 else 1
    group = start // GROUP + tl.arange(0, DEPTH // GROUP)[None, :]
    pair = (group // IN_SPAN * 8 + row % 8) * IN_SPAN + group % IN_SPAN
    return row // 16 * 16 * (depth // GROUP) + pair * 2 + row // 8 % 2, group < depth // GROUP


@triton.jit
def _for_each_column(values: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = values.shape[0]
    GROUPS: tl.constexpr = values.shape[1]
    return values[:, :, None].broadcast_to(ROWS, GROUPS, DEPTH // GROUPS).reshape(ROWS, DEPTH)


@triton.jit
def decode(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    first_row: tl.tensor,
    start: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[ROWS, DEPTH] weights in float32, without the scale that FP4 has for each row."""
    row = first_row + tl.arange(0, ROWS)[:, None]
    values = _load_codes(codes, first_row, start, rows, depth, ROWS, DEPTH)
    at, exists = _locate(row, start, depth, DEPTH, GROUP)
    scale = tl.load(scales + at, (row < rows) & exists, 0)
    if scales.dtype.element_ty == tl.uint8:
        values = e2m1_as_half(values)
        scale = (scale.to(tl.int16) << 7).to(tl.float16, bitcast=True)
    elif zeros is not None:
        nibble, has_zero = _locate(row, start, depth, DEPTH, _ZERO_GROUP)
        both = tl.load(zeros + nibble // 2, (row < rows) & has_zero, 0).to(tl.int32)
        values = (values & 15) - _for_each_column(both >> (nibble % 2 * 4).to(tl.int32) & 15, DEPTH)
    else:
        values = (values & 15) - 8
    return values.to(tl.float32) * _for_each_column(scale.to(tl.float32), DEPTH)


@triton.jit(do_not_specialize=["tokens"])
def _w4a16_gemm(
    out: tl.tensor,
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scale: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    GROUP: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    first_row = tl.program_id(1).to(tl.int64) * ROWS
    row = first_row + tl.arange(0, ROWS)
    is_row = row < rows
    total = tl.zeros((TOKENS, ROWS), tl.float32)
    for start in range(0, depth, DEPTH):
        column = start + tl.arange(0, DEPTH)[None, :]
        inputs = tl.load(x + token * depth + column, (token < tokens) & (column < depth), 0.0)
        weights = decode(codes, scales, zeros, first_row, start, rows, depth, GROUP, ROWS, DEPTH)
        total = tl.dot(inputs, weights.to(inputs.dtype).T, total)
    if row_scale is not None:
        total *= tl.load(row_scale + row, is_row, 0.0)[None, :]
    if bias is not None:
        total += tl.load(bias + row, is_row, 0.0).to(tl.float32)[None, :]
    inside = (token < tokens) & is_row[None, :]
    tl.store(out + token * rows + row[None, :], total.to(out.dtype.element_ty), inside)


def multiply(out: Tensor, x: Tensor, weights: Weights, bias: Tensor | None) -> None:
    tokens, rows = out.shape
    tile = (_FEW_TOKENS, 64, 256) if tokens <= _FEW_TOKENS else (64, 128, 128)
    if (
        interpreting() and rows >= _INTERPRETED_ROWS
    ):  # the interpreter's time goes by operations, not by elements
        tile = tile[0], min(1024, triton.next_power_of_2(rows)), tile[2]
    grid = triton.cdiv(tokens, tile[0]), triton.cdiv(rows, tile[1])
    sizes = tokens, rows, weights.depth, weights.group
    _w4a16_gemm[grid](out, x, *weights, bias, *sizes, *tile, num_warps=8, num_stages=2)
