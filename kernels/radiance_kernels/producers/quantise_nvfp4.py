"""NVFP4 quantisation: two E2M1 codes to a byte, low nibble first, and an E4M3 scale for each 16 columns.

The scales are stored as Blackwell's GEMMs read them: padded with zeros to tiles of 128 rows by 4 blocks, each
tile 512 bytes in the order (row % 32, row // 32, block).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

# Halfway between neighbouring E2M1 magnitudes. A tie goes to the even code.
_TIES_DOWN, _TIES_UP = (0.25, 1.25, 2.5, 5.0), (0.75, 1.75, 3.5)


def empty_nvfp4(like: Tensor, tokens: int, width: int) -> tuple[Tensor, Tensor]:
    if width % 16:
        raise ValueError(f"NVFP4 needs a width that is a multiple of 16, not {width}")
    padded = (tokens + 127) // 128 * 128, (width + 63) // 64 * 4
    return like.new_empty((tokens, width // 2), dtype=torch.uint8), like.new_empty(
        padded, dtype=torch.float8_e4m3fn
    )


def quantise_nvfp4_reference(y: Tensor, global_scale: Tensor) -> tuple[Tensor, Tensor]:
    """Quantise the [M, K] activation `y` in torch."""
    (tokens, width), global_scale = y.shape, global_scale.reshape(())
    rows, blocks = empty_nvfp4(y, tokens, width)[1].shape
    values = y.float().unflatten(1, (width // 16, 16))
    scales = (global_scale * (values.abs().amax(2) * (1 / 6))).clamp(max=448).to(torch.float8_e4m3fn)
    step = scales.float() * global_scale.reciprocal()
    size = (values.abs() * torch.where(step == 0, 0, step.reciprocal())[:, :, None]).flatten(1)
    passed = [size > tie for tie in _TIES_DOWN] + [size >= tie for tie in _TIES_UP]
    codes = (torch.stack(passed).sum(0) + 8 * (y < 0)).byte()
    padded = torch.nn.functional.pad(scales.view(torch.uint8), (0, blocks - width // 16, 0, rows - tokens))
    tiles = padded.view(rows // 128, 4, 32, blocks // 4, 4).transpose(1, 3)
    return codes[:, ::2] | codes[:, 1::2] << 4, tiles.reshape(rows, blocks).view(torch.float8_e4m3fn)


@triton.jit
def _e2m1(size: tl.tensor) -> tl.tensor:
    """Adding 2^22 times the magnitude's power of two makes fp32's own rounding drop all but E2M1's bits."""
    size = tl.minimum(size, 6.0)
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 127)
    steps = (size + ((exponent + 22) << 23).to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) & 7
    return steps + 2 * (exponent - 127)


@triton.jit
def _word_of(row: tl.tensor, tile: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    """Where the four scales of a row in one tile lie, in units of four bytes."""
    return (row // 128 * TILES + tile) * 128 + row % 32 * 4 + row % 128 // 32


@triton.jit
def store_nvfp4(
    packed: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    chunk: tl.tensor,
    global_scale: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Quantise a chunk that starts at column `first` and is zero past the row's end.

    The grid's first axis must count the tokens.
    """
    BLOCKS: tl.constexpr = chunk.shape[0] // 16
    TILES: tl.constexpr = (WIDTH + 63) // 64
    values = chunk.reshape(BLOCKS, 16)
    scale = tl.minimum(global_scale * (tl.max(tl.abs(values), 1) * (1 / 6)), 448.0).to(tl.float8e4nv)
    step = scale.to(tl.float32) * tl.math.div_rn(1.0, global_scale)
    inverse = tl.where(step == 0, 0.0, tl.math.div_rn(1.0, tl.where(step == 0, 1.0, step)))
    codes = _e2m1(tl.abs(values) * inverse[:, None]) + tl.where(values < 0, 8, 0)
    low, high = codes.reshape(BLOCKS * 8, 2).split()
    at = first // 2 + tl.arange(0, BLOCKS * 8)
    tl.store(packed + row * (WIDTH // 2) + at, (low | high << 4).to(tl.uint8), at < WIDTH // 2)
    block = first // 16 + tl.arange(0, BLOCKS)
    tl.store(scales + _word_of(row, block // 4, TILES) * 4 + block % 4, scale, block < TILES * 4)
    if row == tl.num_programs(0) - 1:  # the last row also clears the padding below it
        tile = (first // 64 + tl.arange(0, BLOCKS // 4))[:, None]
        slot = tl.arange(0, 128)[None, :]
        below = slot % 4 * 32 + slot // 4 > row % 128
        words = scales.to(tl.pointer_type(tl.int32)) + (row // 128 * TILES + tile) * 128 + slot
        tl.store(words, 0, below & (tile < TILES))
