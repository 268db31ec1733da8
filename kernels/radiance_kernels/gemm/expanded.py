"""For many tokens: the weights are decoded once, into scratch memory, and torch multiplies."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from radiance_kernels.common.support import interpreting
from radiance_kernels.gemm.matrix import Matrix
from radiance_kernels.gemm.portable import Source, Step

_SCRATCH_WEIGHTS = 1 << 27  # 256 MiB, where a whole output head would take gigabytes
_RUN = 256  # rows. A part of a matrix starts at a multiple of these.


def multiply(x: Tensor, rows: int, decode: Callable[[slice], Tensor], bias: Tensor | None) -> Tensor:
    """`decode` gives a run of the weights' rows, in the type of `x`."""
    out, step = x.new_empty((len(x), rows)), max(1, _SCRATCH_WEIGHTS // (x.shape[1] * _RUN)) * _RUN
    for start in range(0, rows, step):
        part = slice(start, min(start + step, rows))
        if bias is None:
            torch.mm(x, decode(part).T, out=out[:, part])
        else:  # into a strided result, addmm may round the product before it adds the bias
            out[:, part] = torch.addmm(bias[part], x, decode(part).T)
    return out


def decoded(matrix: Matrix, dtype: torch.dtype, rows: slice) -> Tensor:
    """By the decoder of the format's `Tiles`, which must have neither a `scale` nor a `find_rest`."""
    tiles = matrix.tiles()
    height, depth = (_RUN, tiles.depth(512)) if interpreting() else (32, tiles.depth(128))
    out = torch.empty((rows.stop - rows.start, matrix.depth), dtype=dtype, device=matrix.device)
    source, step = Source.of(matrix, tiles, depth), Step.of(tiles, dtype, depth, 1)
    grid = triton.cdiv(matrix.depth, depth), triton.cdiv(len(out), height)
    _expand[grid](out, source, rows.start, rows.stop, step, height, num_warps=2)
    return out


@triton.jit(do_not_specialize=["first", "end"])
def _expand(
    out: tl.tensor, source: tl.tuple, first: tl.tensor, end: tl.tensor, STEP: tl.tuple, ROWS: tl.constexpr
) -> None:
    start, top = tl.program_id(0) * STEP.depth, first + tl.program_id(1).to(tl.int64) * ROWS
    weights = STEP.decode(source, STEP.begin(source, top, ROWS), start, STEP.depth, STEP.dtype, False)
    row, column = top + tl.arange(0, ROWS)[:, None], start + tl.arange(0, STEP.depth)[None, :]
    tl.store(out + (row - first) * source.depth + column, weights, (row < end) & (column < source.depth))
