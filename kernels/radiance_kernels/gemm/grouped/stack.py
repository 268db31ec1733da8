"""The weights of one grouped GEMM, and where an expert's rows lie in them."""

from typing import NamedTuple

import triton
import triton.language as tl

from radiance_kernels.gemm.matrix import Matrix

RUN = 32  # rows


class Stack(NamedTuple):
    """A gated expert has gate and up. With `interleave` zero, all of gate comes first.

    Otherwise runs of this many rows take turns. In `Stored` weights up begins, and a shared expert is not interleaved.
    In any other format a run is `RUN` rows, gate begins, and there is no shared expert.
    """

    routed: Matrix  # all experts, one below the other
    shared: Matrix  # without a shared expert, the routed ones stand in for it
    rows: int  # of one expert
    interleave: int | None  # None for down


@triton.jit
def gate_up_rows(
    column: tl.tensor, is_shared: tl.tensor, WIDTH: tl.constexpr, INTERLEAVE: tl.constexpr
) -> tl.tuple:
    """The rows of gate and of up that give this column of an expert's activation. A shared one is never interleaved."""
    gate, up = column, column + WIDTH
    if INTERLEAVE:
        run = column // INTERLEAVE * INTERLEAVE + column
        routed = 1 - is_shared.to(tl.int32)
        gate, up = gate + (run + INTERLEAVE - gate) * routed, up + (run - up) * routed
    return gate, up


@triton.jit
def scale_index(
    row: tl.tensor, column: tl.tensor, DEPTH: tl.constexpr, SCALE_ROWS: tl.constexpr
) -> tl.tensor:
    """Where a weight's scale is. `row` counts through all experts' matrices, which have `DEPTH` columns."""
    return row + 0 * column if SCALE_ROWS == 1 else row // SCALE_ROWS * (DEPTH // 128) + column // 128
