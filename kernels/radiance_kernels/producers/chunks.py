"""Device code that reads and writes a stretch of one row as a tuple of equal chunks.

Triton blocks are powers of two and model widths are not. Five chunks of 1024 cover 5120 columns with no
idle lane, and equal chunks combine element by element, so that a whole row needs only one reduction.
"""

import triton
import triton.language as tl
from torch import Tensor


def head_layout(tensor: Tensor) -> tuple[int, int]:
    """The `HEAD` and `HEAD_STRIDE` with which `load_chunks` reads this tensor: zeros for dense rows."""
    if tensor.dim() == 2 or tensor.stride(1) == tensor.shape[2]:
        return 0, 0
    return tensor.shape[2], tensor.stride(1)


@triton.jit
def column_offsets(columns: tl.tensor, HEAD: tl.constexpr, HEAD_STRIDE: tl.constexpr) -> tl.tensor:
    if HEAD:
        columns = (columns // HEAD).to(tl.int64) * HEAD_STRIDE + columns % HEAD
    return columns


@triton.jit
def load_chunks(
    row_start: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    HEAD: tl.constexpr = 0,
    HEAD_STRIDE: tl.constexpr = 0,
) -> tl.tuple:
    """Load `COUNT` chunks, of which the first covers `columns`. Columns past the row's end read as zero."""
    chunks: tl.tuple = ()
    for i in tl.static_range(COUNT):
        at = columns + i * columns.shape[0]
        chunk = tl.load(row_start + column_offsets(at, HEAD, HEAD_STRIDE), at < WIDTH, 0.0)
        chunks += (chunk,)
    return chunks


@triton.jit
def store_chunks(row_start: tl.tensor, columns: tl.tensor, chunks: tl.tuple, WIDTH: tl.constexpr) -> None:
    for i in tl.static_range(len(chunks)):
        at = columns + i * columns.shape[0]
        tl.store(row_start + at, chunks[i].to(row_start.dtype.element_ty), at < WIDTH)
