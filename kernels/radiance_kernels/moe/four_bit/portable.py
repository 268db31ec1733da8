"""The grouped GEMM of 4-bit experts in plain Triton, for every card and any number of tokens."""

import math

import triton
import triton.language as tl
from torch import Tensor

from radiance_kernels.common.launch import await_inputs, target_of
from radiance_kernels.common.support import interpreting
from radiance_kernels.gemm.w4a16 import Weights
from radiance_kernels.gemm.w4a16.portable import decode
from radiance_kernels.moe.four_bit.weights import RUN
from radiance_kernels.moe.table import Gemm, Table, expert_of, pair_of

_RUN = tl.constexpr(RUN)


@triton.jit
def four_bit_dot(
    out: tl.tensor,
    x: tl.tensor,
    table: tl.tensor,
    pair_weights: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scale: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    GATED: tl.constexpr,
    PAIRS_A_ROW: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`TILE` of the `ROWS` rows of one group's expert."""
    await_inputs(PDL)
    entry = tl.load(table + tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    expert, pair = expert_of(tl.max(entry)), pair_of(entry)
    if expert >= 0:
        first_row = expert.to(tl.int64) * ROWS + tl.program_id(0) * TILE
        starts = x + pair // PAIRS_A_ROW * DEPTH + tl.arange(0, STEP)[None, :]
        total = tl.zeros([COLUMNS, TILE], tl.float32)
        for at in range(0, DEPTH, STEP):
            values = tl.load(starts + at, entry >= 0, 0.0)
            weights = decode(codes, scales, zeros, first_row, at, first_row + TILE, DEPTH, GROUP, TILE, STEP)
            total = tl.dot(values, weights.to(values.dtype).T, total)
        if row_scale is not None:
            total *= tl.load(row_scale + first_row + tl.arange(0, TILE))[None, :]
        if pair_weights is not None:
            total *= tl.load(pair_weights + pair, entry >= 0, 0.0)
        if GATED:
            gate, up = tl.split(total.reshape(COLUMNS, TILE // (2 * _RUN), 2, _RUN).permute(0, 1, 3, 2))
            total = (gate * tl.sigmoid(gate) * up).reshape(COLUMNS, TILE // 2)
        column = tl.program_id(0) * total.shape[1] + tl.arange(0, total.shape[1])[None, :]
        tl.store(out + pair * (ROWS // TILE * total.shape[1]) + column, total, entry >= 0)


def gemm(weights: Weights, rows: int, gated: bool, pairs_a_row: int, columns: int) -> Gemm:
    """An expert has `rows` rows."""
    target, depth = target_of(weights.codes.device), weights.depth
    tile = math.gcd(rows, 512 if interpreting() else 64 if columns <= 16 else 128)
    sizes = rows, depth, weights.group, gated, pairs_a_row, columns, tile, math.gcd(depth, 128)
    options = {"num_warps": 8, "num_stages": 2, **target.options}

    def run(out: Tensor, x: Tensor, table: Table, pair_weights: Tensor | None = None) -> None:
        four_bit_dot[rows // tile, len(table.entries)](
            out, x, table.entries, pair_weights, *weights, *sizes, target.pdl, **options
        )

    return run
