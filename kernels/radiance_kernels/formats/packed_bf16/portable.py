"""Packed BF16 in plain Triton: the unpacker, a lookup of single rows, and the decoder for cards other than Hopper."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from radiance_kernels.common.support import interpreting
from radiance_kernels.formats.packed_bf16.layout import BLOCK_COLUMNS, TILE_ROWS, Packed, Parts


@triton.jit
def _decode(parts: tl.tuple, tile: tl.tensor, block: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    """One block of each tile, as [16 x tiles, 128] bit patterns. Columns beyond the edge are finite."""
    low, codes, headers, side, length = parts
    TILES: tl.constexpr = tile.shape[0]
    tile, word = tile.to(tl.int64)[:, None], tl.arange(0, 512)[None, :]
    unit = tile * (DEPTH // 64) + 2 * block
    inside = 2 * block + word // 256 < DEPTH // 64
    lows = tl.load(low + unit * 256 + word, inside, 0)
    code = tl.load(codes + unit * 128 + word // 256 * 128 + word % 128, inside, 0).to(tl.uint32)
    code = tl.where(word // 128 % 2 == 0, code, (code << 4) | (code >> 28))
    base = tl.load(side.to(tl.pointer_type(tl.uint8)) + tile * 16 + word // 16 % 16).to(tl.uint32)
    highs = ((code & 0x87878787) + base * 0x01010101).to(tl.int32)

    header = headers + (tile * ((DEPTH + 127) // 128) + block) * 4
    for slot in tl.static_range(4):
        entry = tl.load(header + slot)
        highs = _flip(highs, word, entry)
    at = ~entry
    entry = tl.load(side + at, (at >= 0) & (at < length), 0)
    while tl.max(entry) > 0:
        highs = _flip(highs, word, entry)
        at += 1
        entry = tl.load(side + at, (entry > 0) & (at < length), 0)

    even = (lows & 0x00FF00FF) | ((highs & 0x00FF00FF) << 8)
    odd = ((lows >> 8) & 0x00FF00FF) | (highs & ~0x00FF00FF)
    bits = tl.join(tl.join(even, even >> 16), tl.join(odd, odd >> 16)).to(tl.int16)
    return bits.reshape(TILES, 2, 16, 4, 4, 2, 2).permute(0, 2, 1, 4, 5, 3, 6).reshape(TILES * 16, 128)


@triton.jit
def _flip(highs: tl.tensor, word: tl.tensor, entry: tl.tensor) -> tl.tensor:
    """A zero flips nothing, and a negative word matches no place."""
    return tl.where(word == entry >> 10, highs ^ ((entry & 0xFF) << ((entry >> 5) & 24)), highs)


@triton.jit(do_not_specialize=["first_tile", "rows"])
def _packed_bf16_unpack(
    out: tl.tensor,
    parts: tl.tuple,
    first_tile: tl.tensor,
    rows: tl.tensor,
    DEPTH: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (DEPTH + 127) // 128
    first, block = tl.program_id(0) // BLOCKS * TILES, tl.program_id(0) % BLOCKS
    bits = _decode(
        parts, first_tile + tl.minimum(first + tl.arange(0, TILES), (rows - 1) // 16), block, DEPTH
    )
    row = first.to(tl.int64) * 16 + tl.arange(0, TILES * 16)[:, None]
    column = block * 128 + tl.arange(0, 128)[None, :]
    tl.store(out + row * DEPTH + column, bits, (row < rows) & (column < DEPTH))


@triton.jit(do_not_specialize=["count", "rows"], do_not_specialize_on_alignment=["ids"])
def _packed_bf16_rows(
    out: tl.tensor,
    parts: tl.tuple,
    ids: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    DEPTH: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Decodes each row's whole tile. An index outside the matrix reads the nearest row."""
    at = tl.program_id(0).to(tl.int64) * TILES + tl.arange(0, TILES)
    row = tl.minimum(tl.maximum(tl.load(ids + at, at < count, 0), 0), rows - 1)
    bits = _decode(parts, row // 16, tl.program_id(1), DEPTH).reshape(TILES, 16, 128)
    wanted = tl.arange(0, 16)[None, :, None] == (row % 16)[:, None, None]
    column = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    chosen = tl.sum(tl.where(wanted, bits, 0), 1).to(tl.int16)
    tl.store(out + at[:, None] * DEPTH + column, chosen, (at < count)[:, None] & (column < DEPTH))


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
    """For the GEMMs, with a `DEPTH` of one block."""
    tile = tl.minimum(first_row // 16 + tl.arange(0, ROWS // 16), (rows - 1) // 16)
    return _decode(parts[0], tile, start // DEPTH, parts[1]).to(tl.bfloat16, bitcast=True)


def _tiles(on_a_card: int, at_most: int) -> int:
    """For a program. The interpreter's time goes by the number of programs, and hardly by their size."""
    return min(128, triton.next_power_of_2(at_most)) if interpreting() else on_a_card


def _arguments(parts: Parts) -> tuple[Tensor | int, ...]:
    """With the side list's length: a deep sleep leaves arbitrary headers behind until the weights are reloaded."""
    return (*parts, len(parts.side))


def unpack(packed: Packed, rows: slice = slice(None)) -> Tensor:
    """The BF16 matrix, bit for bit, or a run of its rows."""
    wanted = range(packed.rows)[rows]
    if wanted.start % TILE_ROWS or wanted.step != 1 or not wanted:
        raise ValueError(f"rows must be a run that starts at a multiple of {TILE_ROWS}, not {wanted}")
    out = packed.data.new_empty((len(wanted), packed.depth), dtype=torch.int16)
    tiles = _tiles(2, triton.cdiv(len(out), TILE_ROWS))
    grid = (triton.cdiv(len(out), tiles * TILE_ROWS) * triton.cdiv(packed.depth, BLOCK_COLUMNS),)
    arguments = out, _arguments(packed.parts()), wanted.start // TILE_ROWS, len(out), packed.depth, tiles
    with torch.cuda.device(out.get_device()):
        _packed_bf16_unpack[grid](*arguments, num_warps=2)
    return out.view(torch.bfloat16)


def gather(out: Tensor, packed: Packed, ids: Tensor) -> None:
    if count := ids.numel():
        tiles, parts = _tiles(1, count), _arguments(packed.parts())
        grid = triton.cdiv(count, tiles), triton.cdiv(packed.depth, BLOCK_COLUMNS)
        arguments = out.view(torch.int16), parts, ids.contiguous(), count, packed.rows, packed.depth, tiles
        with torch.cuda.device(out.get_device()):
            _packed_bf16_rows[grid](*arguments, num_warps=1)


def for_decoding(parts: Parts, depth: int) -> tuple[object, ...]:
    return _arguments(parts), tl.constexpr(depth)
