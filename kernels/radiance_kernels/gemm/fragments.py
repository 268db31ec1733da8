"""Turns words that lie by thread into a matrix, in plain Triton. `gemm.wide` describes the four registers."""

import triton
import triton.language as tl


@triton.jit
def halves(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The two 16-bit numbers of each word, along a new last axis."""
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(DTYPE, bitcast=True)


@triton.jit
def as_matrix(first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    """Each register is [tile, 64 columns, r, t, 16 columns, 2]."""
    values = tl.join(tl.join(first, third), tl.join(second, fourth)).permute(0, 7, 2, 1, 4, 6, 3, 5)
    return values.reshape(first.shape[0] * 16, first.shape[1] * 64)
