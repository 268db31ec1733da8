"""Turns words that lie by thread into a matrix, in plain Triton. `gemm.wide` describes the four registers."""

import torch
import triton
import triton.language as tl

from radiance_kernels.common.launch import target_of


def needs_fours(device: torch.device) -> bool:
    """Whether a product with `as_matrix` needs `by_fours`, or Triton would pass it through shared memory.

    Only `mma.sync` does. For the tensor cores of sm_100, Triton 3.6 cannot compile that order.
    """
    if not triton.__version__.startswith(("3.6.", "3.7.")) or not target_of(device).ptx:
        return False
    return triton.runtime.driver.active.get_current_target().arch // 10 in (8, 12)


@triton.jit
def halves(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The two 16-bit numbers of each word, along a new last axis."""
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(DTYPE, bitcast=True)


@triton.jit
def as_matrix(first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    """Each register is [tile, 64 columns, r, t, 16 columns, 2]."""
    values = tl.join(tl.join(first, third), tl.join(second, fourth)).permute(0, 7, 2, 1, 4, 6, 3, 5)
    return values.reshape(first.shape[0] * 16, first.shape[1] * 64)


@triton.jit
def by_fours(values: tl.tensor) -> tl.tensor:
    """Puts a thread's two pairs of each 16 columns side by side. A product stays the same if both factors get it."""
    pairs = values.reshape(values.shape[0], values.shape[1] // 16, 2, 4, 2)
    return pairs.permute(0, 1, 3, 2, 4).reshape(values.shape)
