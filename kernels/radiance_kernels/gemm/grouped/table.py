"""The table that tells the grouped GEMMs which tokens each expert gets.

A pair is one token with one of its experts. Pairs are numbered token by token, with the shared expert last. A
group is a row of the table: some pairs of one expert, each as `expert << PAIR_BITS | pair`, and then -1. The
shared expert's groups come first, and unused rows last.
"""

from typing import Any, NamedTuple, Protocol

import torch
import triton
import triton.language as tl
from torch import Tensor

PAIR_BITS = tl.constexpr(18)
_PAIRS = tl.constexpr(2**PAIR_BITS.value - 1)


class Table(NamedTuple):
    entries: Tensor  # int32 [groups, columns]
    shared_groups: int
    last: Tensor | None = None  # the number of the last routed group that is used, counted from the first


class Gemm(Protocol):
    """`out` has a row for each pair, which is multiplied by its float32 weight before it is rounded.

    Rows in FP8 come as their codes and their scales. The first GEMM of a block includes the activation.
    """

    def __call__(self, out: Any, x: Any, table: Table, pair_weights: Tensor | None = None, /) -> None: ...


class Gemms(NamedTuple):
    gate_up: Gemm
    down: Gemm
    columns: int  # of a group
    width: int
    between: torch.dtype  # what `gate_up` writes. If that is FP8, it also reads FP8.


@triton.jit
def expert_of(entry: tl.tensor) -> tl.tensor:
    return entry >> PAIR_BITS


@triton.jit
def pair_of(entry: tl.tensor) -> tl.tensor:
    return entry & _PAIRS
