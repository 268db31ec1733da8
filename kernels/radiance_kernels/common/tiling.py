"""How a row is divided among threads. The choice is a fixed rule: nothing is tuned at run time."""

import bisect
import functools
from typing import NamedTuple

import triton

_BUCKET_LIMITS = (128,)
_MOST_CHUNKS = 20  # more would spill registers, so a wider row gets wider chunks
_LEAST_CHUNK = 128  # one group of scales

TOKEN_BUCKETS = (1, *(limit + 1 for limit in _BUCKET_LIMITS))
"""One token count for each variant of a kernel: after a call with each, no other count compiles anything."""


class Shape(NamedTuple):
    """The threads that share a chunk. Each producer's are the fastest of nine on an H100, at the 27B's width."""

    warps: int
    vector: int  # columns of a chunk that a thread holds

    @property
    def chunk(self) -> int:
        return self.warps * 32 * self.vector


class Tiling(NamedTuple):
    chunk: int  # columns in a chunk
    chunks: int  # chunks in a program
    parts: int  # programs in a row
    warps: int


def bucket_of(tokens: int) -> int:
    return bisect.bisect_left(_BUCKET_LIMITS, tokens)


@functools.cache
def tile_whole_row(width: int, shape: Shape) -> Tiling:
    """One program per row, in the shape nearest to `shape` that suits the width."""
    chunk, warps = shape.chunk, shape.warps
    while chunk > _LEAST_CHUNK and chunk >= 2 * width:
        chunk, warps = chunk // 2, max(warps // 2, 1)
    while chunk * _MOST_CHUNKS < width:
        chunk, warps = chunk * 2, min(warps * 2, max(16, warps))
    return Tiling(chunk, triton.cdiv(width, chunk), 1, warps)


@functools.cache
def tile_in_parts(width: int) -> Tiling:
    """One chunk per program, for rows whose groups do not depend on each other."""
    chunk = min(max(triton.next_power_of_2(width), _LEAST_CHUNK), 1024)
    return Tiling(chunk, 1, triton.cdiv(width, chunk), max(chunk // 256, 1))
