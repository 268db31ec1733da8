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
from radiance_kernels.gemm.plans import PORTABLE_ROWS, Plan
from radiance_kernels.gemm.portable import Source, Step, launch_options, product


@triton.jit
def _tile(
    tokens: tl.tuple,
    entry: tl.tensor,
    source: tl.tuple,
    is_shared: tl.tensor,
    STEP: tl.tuple,
    ROWS: tl.constexpr,
    INTERLEAVE: tl.constexpr,
    STORED: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    top, first = expert_of(tl.max(entry)).to(tl.int64) * ROWS, tl.program_id(0) * TILE
    if INTERLEAVE is None:
        total = product(tokens, source, top + first, 0, source.depth, TILE, STEP)
    else:
        RUN: tl.constexpr = TILE if STORED else INTERLEAVE
        if STORED:  # a tile of gate and one of up, so that their warps work side by side
            of_gate, of_up = gate_up_rows(first, is_shared, ROWS // 2, INTERLEAVE)
            start = tl.where(tl.arange(0, 2 * TILE)[:, None] < TILE, of_gate, of_up - TILE)
        else:
            start = 2 * first
        both = product(tokens, source, top + start, 0, source.depth, 2 * TILE, STEP)
        gate, up = tl.split(both.reshape(entry.shape[0], TILE // RUN, 2, RUN).permute(0, 1, 3, 2))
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
    STEP: tl.tuple,
    ROWS: tl.constexpr,
    INTERLEAVE: tl.constexpr,
    STORED: tl.constexpr,
    PAIRS_A_ROW: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`TILE` columns of one group's result."""
    await_inputs(PDL)
    entry = tl.load(table + tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    if tl.max(entry) >= 0:
        tokens = x + pair_of(entry) // PAIRS_A_ROW * routed.depth, entry >= 0
        is_shared = tl.program_id(1) < shared_groups
        if STORED and is_shared:
            total = _tile(tokens, entry, shared, is_shared, STEP, ROWS, INTERLEAVE, STORED, TILE)
        else:
            total = _tile(tokens, entry, routed, is_shared, STEP, ROWS, INTERLEAVE, STORED, TILE)
        if pair_weights is not None:
            total *= tl.load(pair_weights + pair_of(entry), entry >= 0, 0.0)
        column = tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]
        tl.store(
            out + pair_of(entry) * (ROWS if INTERLEAVE is None else ROWS // 2) + column, total, entry >= 0
        )


def gemm(stack: Stack, pairs_a_row: int, plan: Plan, dtype: torch.dtype) -> Gemm:
    """The products are formed in `dtype`, and the plan's depth is in bytes."""
    matrix, halves = stack.routed, 1 + (stack.interleave is not None)
    tiles, target, is_stored = matrix.tiles(), target_of(matrix.device), isinstance(matrix, Stored)
    height = 512 if interpreting() else plan.groups * PORTABLE_ROWS
    tile = math.gcd(stack.rows // halves, height // halves, is_stored * (stack.interleave or 0))
    depth = tiles.depth(math.gcd(matrix.depth, plan.depth * 8 // matrix.BITS))
    arguments = {
        "routed": Source.of(matrix, tiles, depth),
        "shared": Source.of(stack.shared, stack.shared.tiles(), depth),
        "STEP": Step.of(tiles, dtype, depth, plan.stages),
        "ROWS": stack.rows,
        "INTERLEAVE": stack.interleave,
        "STORED": is_stored,
        "PAIRS_A_ROW": pairs_a_row,
        "COLUMNS": plan.tokens,
        "TILE": tile,
        "PDL": target.pdl,
        **launch_options(plan, target),
    }

    def run(out: Tensor, x: Tensor, table: Table, pair_weights: Tensor | None = None) -> None:
        grouped_dot[stack.rows // halves // tile, len(table.entries)](
            out, x, table.entries, table.shared_groups, pair_weights, **arguments
        )

    return run
