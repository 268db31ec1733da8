"""For long prompts on Hopper: expand the packed weights into an FP8 scratch matrix, and multiply with torch."""

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from radiance_kernels.formats.mxfp4.fragments import decode, shift_layout
from radiance_kernels.formats.mxfp4.layout import Weights
from radiance_kernels.gemm.pipeline import WARPS

_DEPTH = 256


@gluon.jit
def _mxfp4_expand(
    out: gl.tensor,
    words: gl.tensor,
    shifts: gl.tensor,
    tiles: gl.tensor,
    depth: gl.tensor,
    DEPTH: gl.constexpr,
) -> None:
    first, start = gl.program_id(1).to(gl.int64) * WARPS, gl.program_id(0) * DEPTH
    WORDS: gl.constexpr = gl.BlockedLayout([1, 4], [1, 32], [WARPS, 1], [1, 0])
    tile = first + gl.arange(0, WARPS, gl.SliceLayout(1, WORDS))[:, None]
    word = start * 2 + gl.arange(0, DEPTH * 2, gl.SliceLayout(0, WORDS))[None, :]
    codes = gl.load(words + tile * (depth * 2) + word, (tile < tiles) & (word < depth * 2), 0)

    SHIFTS: gl.constexpr = shift_layout(DEPTH)
    owner = first + gl.arange(0, WARPS, gl.SliceLayout(1, SHIFTS))[:, None]
    shift = start // 16 + gl.arange(0, DEPTH // 16, gl.SliceLayout(0, SHIFTS))[None, :]
    folds = gl.load(shifts + owner * (depth // 16) + shift, (owner < tiles) & (shift < depth // 16), 0)

    OUT: gl.constexpr = gl.BlockedLayout([1, 16], [512 // DEPTH, DEPTH // 16], [WARPS, 1], [1, 0])
    values = gl.convert_layout(decode(codes, folds, DEPTH, 8), OUT)
    row = first * 16 + gl.arange(0, WARPS * 16, gl.SliceLayout(1, OUT))[:, None]
    column = start + gl.arange(0, DEPTH, gl.SliceLayout(0, OUT))[None, :]
    gl.store(out + row * depth + column, values, (row < tiles * 16) & (column < depth))


def expand(weights: Weights) -> Tensor:
    """The FP8 matrix that `row_scale` multiplies."""
    tiles, depth = len(weights.codes) // 16, weights.depth
    out = weights.codes.new_empty((tiles * 16, depth), dtype=torch.float8_e4m3fn)
    grid = triton.cdiv(depth, _DEPTH), triton.cdiv(tiles, WARPS.value)
    shifts = weights.exponents.view(tiles, -1).view(torch.int32)
    _mxfp4_expand[grid](out, weights.codes, shifts, tiles, depth, _DEPTH, num_warps=WARPS.value)
    return out


def multiply(q: Tensor, scale: Tensor, weights: Weights, bias: Tensor | None) -> Tensor:
    """The result is bf16, and has the padding rows too."""
    by_row = weights.row_scale[None, :]  # type: ignore[index]
    return torch._scaled_mm(q, expand(weights).T, scale, by_row, bias, None, torch.bfloat16, True)
