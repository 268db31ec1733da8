"""Decodes the layout in plain Triton. It forms the same weights as the Hopper decoders."""

import triton
import triton.language as tl

from radiance_kernels.formats.w4a16.layout import ZERO_GROUP
from radiance_kernels.loading.nvfp4 import e2m1_as_half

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
    parts: tl.tuple,
    first_row: tl.tensor,
    start: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Weights in float32, without the scale that FP4 has for each row."""
    codes, scales = parts[0], parts[1]
    row = first_row + tl.arange(0, ROWS)[:, None]
    values = _load_codes(codes, first_row, start, rows, depth, ROWS, DEPTH)
    at, exists = _locate(row, start, depth, DEPTH, parts[3])
    scale = tl.load(scales + at, (row < rows) & exists, 0)
    if scales.dtype.element_ty == tl.uint8:
        values = e2m1_as_half(values)
        scale = (scale.to(tl.int16) << 7).to(tl.float16, bitcast=True)
    elif parts[2] is not None:
        nibble, has_zero = _locate(row, start, depth, DEPTH, _ZERO_GROUP)
        both = tl.load(parts[2] + nibble // 2, (row < rows) & has_zero, 0).to(tl.int32)
        values = (values & 15) - _for_each_column(both >> (nibble % 2 * 4).to(tl.int32) & 15, DEPTH)
    else:
        values = (values & 15) - 8
    return values.to(tl.float32) * _for_each_column(scale.to(tl.float32), DEPTH)
