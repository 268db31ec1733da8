"""The grouped GEMM in plain Triton, with 16-bit activations, for every card, format and width."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from radiance_kernels.common.launch import await_inputs, target_of
from radiance_kernels.common.support import interpreting
from radiance_kernels.gemm.grouped.stack import Stack, gate_up_rows
from radiance_kernels.gemm.grouped.table import Gemm, Table, expert_of, pair_of
from radiance_kernels.gemm.matrix import Stored
from radiance_kernels.gemm.portable import TYPES, Source, product


@triton.jit
def _tile(
    starts: tl.tensor,
    entry: tl.tensor,
    source: tl.tuple,
    is_shared: tl.tensor,
    DECODE: tl.constexpr,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    INTERLEAVE: tl.constexpr,
    STORED: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    top, first = expert_of(tl.max(entry)).to(tl.int64) * ROWS, tl.program_id(0) * TILE
    if INTERLEAVE is None:
        total = product(starts, entry >= 0, None, source, top + first, DECODE, DTYPE, TILE, STEP)
    else:
        if STORED:
            of_gate, of_up = gate_up_rows(first, is_shared, ROWS // 2, INTERLEAVE)
            gate = product(starts, entry >= 0, None, source, top + of_gate, DECODE, DTYPE, TILE, STEP)
            up = product(starts, entry >= 0, None, source, top + of_up, DECODE, DTYPE, TILE, STEP)
        else:
            both = product(starts, entry >= 0, None, source, top + 2 * first, DECODE, DTYPE, 2 * TILE, STEP)
            gate, up = tl.split(
                both.reshape(entry.shape[0], TILE // INTERLEAVE, 2, INTERLEAVE).permute(0, 1, 3, 2)
            )
        total = (gate * tl.sigmoid(gate) * up).reshape(entry.shape[0], TILE)
    return total


@triton.jit(do_not_specialize=["shared_groups"])
def grouped_dot(
    out: tl.tensor,
    x: tl.tensor,
    table: tl.tensor,
    shared_groups: tl.tensor,
    pair_weights: tl.tensor,
    routed: tl.tuple,
    shared: tl.tuple,
    DECODE: tl.constexpr,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    INTERLEAVE: tl.constexpr,
    STORED: tl.constexpr,
    PAIRS_A_ROW: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`TILE` columns of one group's result."""
    await_inputs(PDL)
    entry = tl.load(table + tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    if tl.max(entry) >= 0:
        starts, is_shared = x + pair_of(entry) // PAIRS_A_ROW * routed.depth, tl.program_id(1) < shared_groups
        if STORED and is_shared:
            total = _tile(
                starts, entry, shared, is_shared, DECODE, DTYPE, ROWS, INTERLEAVE, STORED, TILE, STEP
            )
        else:
            total = _tile(
                starts, entry, routed, is_shared, DECODE, DTYPE, ROWS, INTERLEAVE, STORED, TILE, STEP
            )
        if pair_weights is not None:
            total *= tl.load(pair_weights + pair_of(entry), entry >= 0, 0.0)
        column = tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]
        tl.store(
            out + pair_of(entry) * (ROWS if INTERLEAVE is None else ROWS // 2) + column, total, entry >= 0
        )


def gemm(stack: Stack, pairs_a_row: int, columns: int, dtype: torch.dtype) -> Gemm:
    """The products are formed in `dtype`."""
    matrix, halves = stack.routed, 1 + (stack.interleave is not None)
    tiles, target, is_stored = matrix.tiles(), target_of(matrix.device), isinstance(matrix, Stored)
    height = 512 if interpreting() else 64 if columns <= 16 or is_stored else 128
    tile = math.gcd(stack.rows // halves, height // halves, is_stored * (stack.interleave or 0))
    arguments = {
        "routed": Source.of(matrix, tiles),
        "shared": Source.of(stack.shared, stack.shared.tiles()),
        "DECODE": tiles.decode,
        "DTYPE": TYPES[dtype],
        "ROWS": stack.rows,
        "INTERLEAVE": stack.interleave,
        "STORED": is_stored,
        "PAIRS_A_ROW": pairs_a_row,
        "COLUMNS": columns,
        "TILE": tile,
        "STEP": math.gcd(matrix.depth, 64 if is_stored and columns > 16 else 128),
        "PDL": target.pdl,
        "num_warps": tiles.warps,
        "num_stages": 2,
        **target.options,
    }

    def run(out: Tensor, x: Tensor, table: Table, pair_weights: Tensor | None = None) -> None:
        grouped_dot[stack.rows // halves // tile, len(table.entries)](
            out, x, table.entries, table.shared_groups, pair_weights, **arguments
        )

    return run
