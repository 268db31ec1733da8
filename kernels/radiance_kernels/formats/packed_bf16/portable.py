"""Packed BF16 in plain Triton: the unpacker, a lookup of single rows, and the decoder for cards other than Hopper."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from radiance_kernels.common.launch import target_of
from radiance_kernels.common.support import interpreting
from radiance_kernels.formats.packed_bf16 import instructions
from radiance_kernels.formats.packed_bf16.layout import BLOCK_COLUMNS, TILE_ROWS, Packed, Parts
from radiance_kernels.gemm.fragments import as_matrix, halves

_INTERLEAVE = tl.constexpr(instructions.INTERLEAVE)
_APPLY, _OPERANDS = (
    tl.constexpr(instructions.apply_header()),
    tl.constexpr(",".join(["=&r"] * 8 + ["r"] * 28)),
)


@triton.jit
def _hold(parts: tl.tuple, tile: tl.tensor) -> tl.tuple:
    """The tiles as a column, and for each word of codes the bases of its two rows."""
    tile, at = tile.to(tl.int64)[:, None], tl.arange(0, 256)[None, :]
    bases = parts[3].to(tl.pointer_type(tl.uint8)) + tile * 16 + at // 16 % 8
    return tile, tl.load(bases).to(tl.int32) * 0x01010101, tl.load(bases + 8).to(tl.int32) * 0x01010101


@triton.jit
def _decode(
    parts: tl.tuple,
    held: tl.tuple,
    block: tl.tensor,
    DEPTH: tl.constexpr,
    LISTS: tl.constexpr,
    OTHERS: tl.constexpr,
) -> tl.tensor:
    """One block of each tile, as [16 x tiles, 128] bit patterns. Columns beyond the edge are finite.

    `LISTS` asks for the blocks whose exceptions go on in the side list, and `OTHERS` for the rest. Any other is zero.
    """
    low, codes, headers, side, length = parts[0], parts[1], parts[2], parts[3], parts[4]
    tile, upper, lower = held
    at, unit = tl.arange(0, 256)[None, :], tile * (DEPTH // 64) + 2 * block
    inside, word = (2 * block + at // 128 < DEPTH // 64) | (DEPTH % 128 == 0), at // 128 * 256 + at % 128
    code = tl.load(codes + unit * 128 + at, inside, 0).to(tl.uint32)
    upper += (code & 0x87878787).to(tl.int32)
    lower += (((code << 4) | (code >> 28)) & 0x87878787).to(tl.int32)

    header = headers + (tile * ((DEPTH + 127) // 128) + block) * 4
    entries = tl.load(header), tl.load(header + 1), tl.load(header + 2), tl.load(header + 3)
    last = entries[3]
    if parts[5]:
        inputs = upper, lower, word, entries[0], entries[1], entries[2], last
        upper, lower = tl.inline_asm_elementwise(_APPLY, _OPERANDS, inputs, (tl.int32, tl.int32), True, 4)
    else:
        for slot in tl.static_range(4):
            upper, lower = _flip(upper, word, entries[slot]), _flip(lower, word + 128, entries[slot])
    if LISTS:
        index = ~last
        entry = tl.load(side + index, (index >= 0) & (index < length), 0)
        while tl.max(entry) > 0:
            upper, lower = _flip(upper, word, entry), _flip(lower, word + 128, entry)
            index += 1
            entry = tl.load(side + index, (entry > 0) & (index < length), 0)

    kept = -1 if LISTS and OTHERS else last >> 31 if LISTS else ~last >> 31
    first, third = _interleave(tl.load(low + unit * 256 + word, inside, 0) & kept, upper & kept, parts[5])
    second, fourth = _interleave(
        tl.load(low + unit * 256 + word + 128, inside, 0) & kept, lower & kept, parts[5]
    )
    return as_matrix(first, second, third, fourth)


@triton.jit
def _interleave(lows: tl.tensor, highs: tl.tensor, PTX: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if PTX:
        first, second = tl.inline_asm_elementwise(
            _INTERLEAVE, "=r,=r,r,r", [lows, highs], (tl.int32, tl.int32), True, 1
        )
    else:
        even, odd = (
            lows & 0x00FF00FF | (highs & 0x00FF00FF) << 8,
            lows >> 8 & 0x00FF00FF | highs & ~0x00FF00FF,
        )
        first, second = even & 0xFFFF | odd << 16, even >> 16 & 0xFFFF | odd & ~0xFFFF
    SHAPE: tl.constexpr = (lows.shape[0], 2, 8, 4, 4)
    return halves(first.reshape(SHAPE), tl.int16), halves(second.reshape(SHAPE), tl.int16)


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
    held = _hold(parts, first_tile + tl.minimum(first + tl.arange(0, TILES), (rows - 1) // 16))
    bits = _decode(parts, held, block, DEPTH, True, True)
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
    bits = _decode(parts, _hold(parts, row // 16), tl.program_id(1), DEPTH, True, True).reshape(
        TILES, 16, 128
    )
    wanted = tl.arange(0, 16)[None, :, None] == (row % 16)[:, None, None]
    column = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    chosen = tl.sum(tl.where(wanted, bits, 0), 1).to(tl.int16)
    tl.store(out + at[:, None] * DEPTH + column, chosen, (at < count)[:, None] & (column < DEPTH))


@triton.jit
def begin(source: tl.tuple, first_row: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    return _hold(
        source.parts[0], tl.minimum(first_row // 16 + tl.arange(0, ROWS // 16), (source.rows - 1) // 16)
    )


@triton.jit
def decode(
    source: tl.tuple,
    held: tl.tuple,
    start: tl.tensor,
    DEPTH: tl.constexpr,
    DTYPE: tl.constexpr,
    REST: tl.constexpr,
) -> tl.tensor:
    """For the GEMMs, with a `DEPTH` of one block."""
    bits = _decode(source.parts[0], held, start // DEPTH, source.parts[1], REST, not REST)
    return bits.to(tl.bfloat16, bitcast=True)


@triton.jit
def find_lists(
    source: tl.tuple, first_row: tl.tensor, start: tl.tensor, end: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    """The first block from `start` on whose exceptions go on in the side list, in any tile."""
    BLOCKS: tl.constexpr = (source.parts[1] + 127) // 128
    tile = first_row // 16 + tl.arange(0, ROWS // 16)[:, None]
    block = tl.arange(0, triton.next_power_of_2(BLOCKS))[None, :]
    wanted = (tile * 16 < source.rows) & (block * 128 >= start) & (block * 128 < end)
    last = tl.load(source.parts[0][2] + (tile * BLOCKS + block) * 4 + 3, wanted, 0)
    return tl.min(tl.where(last < 0, block * 128, end))


def _tiles(on_a_card: int, at_most: int) -> int:
    """The tiles for each program. The interpreter's time depends on the number of programs, hardly their size."""
    return min(128, triton.next_power_of_2(at_most)) if interpreting() else on_a_card


def _arguments(parts: Parts) -> tuple[object, ...]:
    """Adds the side list's length as a bound: after a level 2 sleep, headers are garbage until the reload."""
    return (*parts, len(parts.side), tl.constexpr(target_of(parts.side.device).ptx))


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
