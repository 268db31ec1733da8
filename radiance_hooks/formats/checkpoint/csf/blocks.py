"""`csf_32x2_v1`, which stores blocks of 32 rows by 2 columns.

A band of 128 rows stores one pair of columns after another, each from top to bottom; an odd last column
stands alone. Two pairs of a band are a tile, and 32 tiles a page. An exception is a uint16 of
`byte << 8 | 2 * row in block + column in block`. `page_bases` gives the byte offset of each page's first
exception, and `offsets` a 0 for each page and then the running count after each of its blocks.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from radiance_hooks.formats.checkpoint.csf.codec import (
    Array,
    Codec,
    PartError,
    Shape,
    pack_nibbles,
    spread_nibbles,
)

if TYPE_CHECKING:
    import torch

BLOCK, BAND, PAGE = 32, 128, 32
BASES, CODES, PAGE_BASES, OFFSETS, EXCEPTIONS = (
    f"csf32_{part}" for part in ("bases", "codes", "page_bases", "offsets", "exceptions")
)


class Layout(NamedTuple):
    corner: Array  # for each block, in stored order: its first cell in the matrix
    narrow: Array  # ... whether it has one column only
    page: Array
    slot: Array  # ... where `offsets` holds its running count
    first: Array  # for each page: its first block


@lru_cache(maxsize=32)
def layout(rows: int, columns: int) -> Layout:
    top, left = (axis.ravel() for axis in np.mgrid[0:rows:BLOCK, 0:columns:2])
    order = np.lexsort((top, left, top // BAND))
    top, left = top[order], left[order]
    page = (top // BAND * ((columns + 3) // 4) + left // 4) // PAGE
    first = np.unique(page, return_index=True)[1]
    return Layout(top * columns + left, left == columns - 1, page, np.arange(len(page)) + page + 1, first)


class BlockCodec(Codec):
    name = "csf_32x2_v1"
    parts: ClassVar = {BASES: "U8", CODES: "U8", PAGE_BASES: "U32", OFFSETS: "U16", EXCEPTIONS: "U16"}

    def fits(self, rows: int, columns: int) -> bool:
        return rows % BLOCK == 0 and rows * columns > 0

    def geometry(self, shapes: Sequence[Shape], weight: Shape | None) -> tuple[int, int]:
        bases, codes, page_bases, offsets = shapes
        if len(bases) != 1 or not self.fits(rows := bases[0], 1):
            raise PartError(BASES, f"its shape {list(bases)} is not [a multiple of {BLOCK}]")
        if len(codes) != 1 or not codes[0] or 2 * codes[0] % rows:
            raise PartError(CODES, f"its shape {list(codes)} is not [{rows} * columns / 2]")
        blocks = layout(rows, columns := 2 * codes[0] // rows)
        pages = len(blocks.first)
        for part, shape, size in (
            (PAGE_BASES, page_bases, pages),
            (OFFSETS, offsets, len(blocks.page) + pages),
        ):
            if shape != (size,):
                raise PartError(part, f"its shape is {list(shape)}; {rows} x {columns} scales need [{size}]")
        return rows, columns

    def patches(self, dense: Sequence[Array], records: Array, counts: Array, shape: Shape) -> Array:
        bases, _, page_bases, offsets = dense
        self.check_bases(bases)
        blocks = layout(*shape)
        # Within a page, neighbouring offsets differ by a block's count. A fall wraps around to over 64.
        sizes = (offsets[:, 1:] - offsets[:, :-1]).take(blocks.slot - 1, axis=1)
        if offsets[:, blocks.slot[blocks.first] - 1].any() or sizes.max() > 2 * BLOCK:
            raise PartError(OFFSETS, "each page must count up from 0, by at most 64 for a block")
        totals = offsets[:, blocks.slot[np.append(blocks.first[1:], 0) - 1]].astype(np.int64)
        ends = totals.cumsum(1)
        if (page_bases != 2 * (ends - totals)).any():
            raise PartError(PAGE_BASES, f"it disagrees with the counts in {OFFSETS}")
        if (ends[:, -1] != counts).any():
            raise PartError(EXCEPTIONS, f"it has {counts[0]} records, but {OFFSETS} counts {ends[0, -1]}")
        used = np.flatnonzero(sizes != 0)
        owner = used.repeat(sizes.ravel()[used])
        matrix, block = np.divmod(owner, len(blocks.page))
        place = (records & 255).astype(np.int64)
        if ((place >= 2 * BLOCK) | (place & blocks.narrow[block])).any():
            raise PartError(EXCEPTIONS, "a position is out of range for its block")
        if (np.diff(owner << 6 | place) <= 0).any():
            raise PartError(EXCEPTIONS, "positions must increase within a block")
        cell = (matrix * shape[0] + (place >> 1)) * shape[1] + blocks.corner[block] + (place & 1)
        return cell << 8 | records >> 8

    def bases(self, dense: Sequence[Array], columns: int) -> Array:
        return dense[0].reshape(-1)

    def unpack(self, dense: Sequence[Array], out: Array, spare: Array) -> None:
        count, rows, columns = out.shape
        spread_nibbles(dense[1], spare, out)
        stored = spare.reshape(count, -1).view("<u2")
        whole, paired = rows - rows % BAND, columns - columns % 2
        for top, bottom in (0, whole), (whole, rows):
            if height := min(bottom - top, BAND):
                bands = stored[:, top * columns // 2 : bottom * columns // 2]
                bands = bands.reshape(count, -1, height * columns // 2)
                target = out[:, top:bottom].reshape(count, -1, height, columns)
                pairs = bands[..., : height * paired // 2].reshape(*bands.shape[:2], paired // 2, height)
                target[..., :paired].view("<u2")[...] = pairs.swapaxes(2, 3)
                if paired < columns:
                    target[..., -1] = bands[..., height * paired // 2 :].view(np.uint8)

    def launch(
        self, dense: Sequence["torch.Tensor"], patches: "torch.Tensor", shape: Shape
    ) -> "torch.Tensor":
        from radiance_kernels.loading.csf import csf32_decode_batch

        return csf32_decode_batch(dense[0], dense[1], patches)

    def encode(self, matrix: Array) -> list[Array]:
        bases, codes, outside = self.split(matrix)
        blocks, place = layout(*matrix.shape), np.arange(2 * BLOCK)
        real = ~(blocks.narrow[:, None] & (place % 2 == 1))
        cells = np.where(real, blocks.corner[:, None] + place // 2 * matrix.shape[1] + place % 2, 0)
        marked = outside.ravel()[cells] & real
        records = matrix.ravel()[cells[marked]].astype("<u2") << 8 | np.nonzero(marked)[1].astype("<u2")
        before = np.append(0, marked.sum(1).cumsum())
        offsets = np.zeros(len(blocks.page) + len(blocks.first), "<u2")
        offsets[blocks.slot] = before[1:] - before[blocks.first][blocks.page]
        page_bases = (2 * before[blocks.first]).astype("<u4")
        return [bases, pack_nibbles(codes.ravel()[cells[real]]), page_bases, offsets, records]
