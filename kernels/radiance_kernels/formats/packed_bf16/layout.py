"""BF16 weights in 12.2 bits, without loss: the layout, the packer and the unpacker's torch twin.

A BF16 number's low byte is kept as it is. Its high byte holds the sign and a *level*, the top seven bits of the
exponent. Each row has a window of eight levels, which is sixteen exponents, and a weight stores its sign and its
place in that window in four bits. A weight outside the window is an *exception*: a list says which bits of its
level to flip. Decoders apply the list before they multiply, so no value is a special case.

A *tile* is 16 rows. A *unit* is 64 columns of a tile, ordered as the 32 threads of a warp hold wgmma's operand, and
a *block* is two units. All parts lie in one int32 tensor, whose size depends only on the matrix's shape:

    low      [tiles, units, 256]  the low bytes, by upper or lower eight rows, thread, 16 columns and byte
    codes    [tiles, units, 128]  the bits 0x87 of each byte for the upper rows, and after a rotation for the lower
    headers  [tiles, blocks, 4]   a block's exceptions, each `byte of the block << 8 | bits to flip`, then zeros
    side     [...]                each row's lowest level as a byte, then the lists that outgrow their headers

Where a block has more than four exceptions, its last header word is `~index` of the rest in `side`. A zero ends them.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

BITS = 12.2  # for each weight, with the room for exceptions
TILE_ROWS, UNIT_COLUMNS, BLOCK_COLUMNS = 16, 64, 128
_BLOCK_WEIGHTS = TILE_ROWS * BLOCK_COLUMNS
_HEADER_WORDS = 4
_CHUNK_WEIGHTS = 1 << 24


class TooManyExceptions(ValueError):
    """The lists of exceptions do not fit into `BITS` bits a weight."""


class Parts(NamedTuple):
    low: Tensor
    codes: Tensor
    headers: Tensor
    side: Tensor

    @property
    def bases(self) -> Tensor:
        return self.side.view(torch.uint8)[: len(self.low) * TILE_ROWS]


class Packed(NamedTuple):
    """A [rows, depth] matrix."""

    data: Tensor
    rows: int
    depth: int

    def parts(self) -> Parts:
        shapes = _shapes(self.rows, self.depth)
        size = words_for(self.rows, self.depth)
        if self.data.dtype != torch.int32 or self.data.shape != (size,) or not self.data.is_contiguous():
            raise ValueError(
                f"packed data for [{self.rows}, {self.depth}] must be a contiguous int32 [{size}],"
                f" not {self.data.dtype} {list(self.data.shape)}"
            )
        sizes = [math.prod(shape) for shape in shapes]
        *planes, side = self.data.split([*sizes, size - sum(sizes)])
        low, codes, headers = (plane.view(shape) for plane, shape in zip(planes, shapes, strict=True))
        return Parts(low, codes, headers, side)


def _shapes(rows: int, depth: int) -> list[tuple[int, int, int]]:
    tiles, units = -(-rows // TILE_ROWS), depth // UNIT_COLUMNS
    return [(tiles, units, 256), (tiles, units, 128), (tiles, -(-units // 2), _HEADER_WORDS)]


def words_for(rows: int, depth: int) -> int:
    """Below 128 columns, the headers and bases alone take a little more than `BITS`."""
    shapes = _shapes(rows, depth)
    padded = shapes[0][0] * TILE_ROWS
    return max(int(padded * depth * BITS / 32), sum(map(math.prod, shapes)) + padded // 4)


def unpackable(weight: Tensor) -> str | None:
    """Why no matrix of this type and shape can be packed."""
    if weight.dtype != torch.bfloat16:
        return f"the weights are {weight.dtype}, not bfloat16"
    if weight.dim() != 2 or not weight.numel() or weight.shape[1] % UNIT_COLUMNS:
        return f"the weights are {list(weight.shape)}, not [N, K] with K a multiple of {UNIT_COLUMNS}"
    return None


def pack(weight: Tensor, out: Tensor | None = None) -> Packed:
    """Works through the rows in chunks, so it needs little memory beside the result. Raises `TooManyExceptions`.

    `out` is an int32 tensor of `words_for` elements.
    """
    if reason := unpackable(weight):
        raise ValueError(reason)
    rows, depth = weight.shape
    words = weight.new_empty(words_for(rows, depth), dtype=torch.int32) if out is None else out
    packed = Packed(words.zero_(), rows, depth)
    parts = packed.parts()
    used, step = len(parts.bases) // 4, max(1, _CHUNK_WEIGHTS // (TILE_ROWS * depth))
    for first in range(0, len(parts.low), step):
        tiles, lines = slice(first, first + step), slice(first * TILE_ROWS, (first + step) * TILE_ROWS)
        chunk = weight.detach()[lines].view(torch.int16)
        chunk = torch.nn.functional.pad(chunk, (0, 0, 0, -len(chunk) % TILE_ROWS)).contiguous()
        parts.bases[lines] = bases = _choose_bases(chunk)
        flips = _write_planes(chunk, bases, parts.low[tiles], parts.codes[tiles])
        used = _write_exceptions(flips, parts.headers[tiles], parts.side, used)
    return packed


def _choose_bases(chunk: Tensor) -> Tensor:
    """Of four windows around a row's mean level, the one that holds most. A few outliers do not move the mean."""
    levels = chunk.view(torch.uint8)[:, 1::2] & 0x7F
    mean = levels.sum(1, keepdim=True, dtype=torch.int32) // levels.shape[1]
    bases = (mean + torch.arange(-6, -2, device=chunk.device)).clamp(0, 120).to(torch.uint8)
    outside = [(levels - base[:, None] > 7).sum(1, dtype=torch.int32) for base in bases.unbind(1)]
    return bases.gather(1, torch.stack(outside, 1).argmin(1, keepdim=True))[:, 0]


def _write_planes(chunk: Tensor, bases: Tensor, low: Tensor, codes: Tensor) -> Tensor:
    """Returns, in the order of `low`, the bits in which each decoded level is wrong."""
    tiles, units = low.shape[:2]
    # tile, eight rows, row, unit, 16 columns, 8 columns, thread. Each word holds two neighbouring weights.
    pairs = chunk.view(torch.int32).view(tiles, 2, 8, units, 4, 2, 4).permute(0, 3, 1, 2, 6, 4, 5)
    both = pairs.contiguous().view(torch.uint8).view(tiles, units, 2, 8, 64, 2)
    low.view(torch.uint8).view(both.shape[:-1]).copy_(both[..., 0])
    high, base = both[..., 1].contiguous(), bases.view(tiles, 1, 2, 8, 1)
    code = ((high - base) & 7) | (high & 0x80)
    upper, lower = code.view(torch.int32).view(tiles, units, 2, 128).unbind(2)
    codes.copy_(upper | ((lower >> 4) & 0x0FFFFFFF) | (lower << 28))
    return ((code + base) ^ high).view(tiles, -1)


def _write_exceptions(flips: Tensor, headers: Tensor, side: Tensor, used: int) -> int:
    """Appends to the `used` words of `side`, and returns how many are used then."""
    count = int(flips.count_nonzero())
    full = TooManyExceptions(
        f"{count / flips.numel():.2%} of the weights in a run of rows lie outside their row's 16 exponents,"
        f" too many for {BITS} bits a weight"
    )
    if count > headers.numel() + len(side) - used:
        raise full
    tile, at = flips.nonzero(as_tuple=True)
    entries = (at % _BLOCK_WEIGHTS << 8 | flips[tile, at]).int()
    block, headers = tile * headers.shape[1] + at // _BLOCK_WEIGHTS, headers.view(-1, _HEADER_WORDS)
    counts = torch.bincount(block, minlength=len(headers))
    rank = torch.arange(count, device=flips.device) - (counts.cumsum(0) - counts)[block]
    spills, kept = counts > _HEADER_WORDS, _HEADER_WORDS - 1
    lengths = spills * (counts - kept + 1)
    starts, end = used + lengths.cumsum(0) - lengths, used + int(lengths.sum())
    if end > len(side):
        raise full
    aside = spills[block] & (rank >= kept)
    side[(starts[block] + rank - kept)[aside]] = entries[aside]
    headers.view(-1)[(block * _HEADER_WORDS + rank)[~aside]] = entries[~aside]
    headers[:, kept] = torch.where(spills, ~starts, headers[:, kept])
    return end


def count_exceptions(packed: Packed) -> int:
    parts = packed.parts()
    return int((parts.headers > 0).sum() + parts.side[len(parts.bases) // 4 :].count_nonzero())


def unpack_reference(packed: Packed) -> Tensor:
    """The torch twin of `unpack`."""
    parts = packed.parts()
    tiles, units = parts.low.shape[:2]
    rotated = (parts.codes << 4) | ((parts.codes >> 28) & 0xF)
    codes = torch.stack([parts.codes, rotated], 2).view(torch.uint8).view(tiles, units, 2, 8, 64)
    high = ((codes & 0x87) + parts.bases.view(tiles, 1, 2, 8, 1)).view(tiles, -1)
    tile, block, slot = parts.headers.nonzero(as_tuple=True)
    words = parts.headers[tile, block, slot]
    while len(words):
        entries = torch.where(words < 0, parts.side[(~words).clamp(min=0)], words)
        at = block * _BLOCK_WEIGHTS + (entries >> 8)
        real = entries != 0
        high[tile[real], at[real]] ^= entries[real].to(torch.uint8)
        more = real & (words < 0)
        tile, block, words = tile[more], block[more], words[more] - 1
    pairs = torch.stack([parts.low.view(torch.uint8).view(tiles, -1), high], 2).view(tiles, -1)
    pairs = pairs.view(torch.int32).view(tiles, units, 2, 8, 4, 4, 2).permute(0, 2, 3, 1, 5, 6, 4)
    return pairs.reshape(tiles * TILE_ROWS, -1).view(torch.bfloat16)[: packed.rows]
