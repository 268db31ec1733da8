"""The experts' grouped GEMMs in plain Triton, with 16-bit activations, for every card and any width."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from radiance_kernels.common.launch import await_inputs, target_of
from radiance_kernels.moe.table import Gemm, Table, expert_of, pair_of
from radiance_kernels.moe.weights import Matrices, gate_up_rows, scale_index


@triton.jit(do_not_specialize=["shared_groups"])
def grouped_dot(
    out: tl.tensor,
    x: tl.tensor,
    table: tl.tensor,
    shared_groups: tl.tensor,
    pair_weights: tl.tensor,
    routed: tl.tensor,
    shared: tl.tensor,
    routed_scale: tl.tensor,
    shared_scale: tl.tensor,
    DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    INTERLEAVE: tl.constexpr,
    PAIRS_A_ROW: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`TILE` rows of one group's expert. `INTERLEAVE` is None for down. Activations get the type `DTYPE`."""
    # vLLM quantises down's input to FP8 straight from float32, so it may lie beyond float16's range.
    SHRINKS: tl.constexpr = INTERLEAVE is None and tl.float16 == DTYPE
    await_inputs(PDL)
    entry = tl.load(table + tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    expert, is_shared = expert_of(tl.max(entry)), tl.program_id(1) < shared_groups
    if expert >= 0:
        row = tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]
        if INTERLEAVE is not None:
            of_gate, of_up = gate_up_rows(row // 2, is_shared, ROWS // 2, INTERLEAVE)
            row = tl.where(row % 2 == 0, of_gate, of_up)
        row += expert * ROWS
        weights = tl.multiple_of(tl.where(is_shared, shared, routed), 16) + row.to(tl.int64) * DEPTH
        starts = x + pair_of(entry) // PAIRS_A_ROW * DEPTH
        total = tl.zeros([COLUMNS, TILE], tl.float32)
        for first in range(0, DEPTH, STEP):
            at = first + tl.arange(0, STEP)
            values = tl.load(starts + at[None, :], entry >= 0, 0.0)
            if SHRINKS:
                excess = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True) * 2.0**-15, 1.0)
                values /= excess
            values = values.to(DTYPE)
            product = tl.dot(values, tl.load(weights + at[:, None]).to(values.dtype))
            if SHRINKS:
                product *= excess
            if SCALE_ROWS:
                scales = tl.where(is_shared, shared_scale, routed_scale)
                product *= tl.load(scales + scale_index(row, first, DEPTH, SCALE_ROWS))
            total += product
        if pair_weights is not None:
            total *= tl.load(pair_weights + pair_of(entry), entry >= 0, 0.0)
        if INTERLEAVE is not None:
            gate, up = tl.split(total.reshape(COLUMNS, TILE // 2, 2))
            total = gate * tl.sigmoid(gate) * up
        column = tl.program_id(0) * total.shape[1] + tl.arange(0, total.shape[1])[None, :]
        tl.store(out + pair_of(entry) * (ROWS // TILE * total.shape[1]) + column, total, entry >= 0)


def gemm(matrices: Matrices, pairs_a_row: int, columns: int, dtype: torch.dtype) -> Gemm:
    (_, rows, depth), target = matrices.routed.shape, target_of(matrices.routed.device)
    tile, half = math.gcd(rows, 64), tl.float16 if dtype == torch.float16 else tl.bfloat16
    sizes = {
        "ROWS": rows,
        "DEPTH": depth,
        "SCALE_ROWS": matrices.scale_rows,
        "INTERLEAVE": matrices.interleave,
    }
    sizes |= {"PAIRS_A_ROW": pairs_a_row, "COLUMNS": columns, "TILE": tile, "STEP": math.gcd(depth, 128)}
    options = {
        "DTYPE": half,
        "PDL": target.pdl,
        "num_stages": 3 if columns <= 16 else 2,
        **sizes,
        **target.options,
    }

    def run(out: Tensor, x: Tensor, table: Table, pair_weights: Tensor | None = None) -> None:
        grouped_dot[rows // tile, len(table.entries)](
            out, x, table.entries, table.shared_groups, pair_weights, *matrices[:4], **options
        )

    return run
