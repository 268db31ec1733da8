"""The experts' grouped GEMMs in plain Triton, with 16-bit activations, for every card and any width."""

import math

import triton
import triton.language as tl
from torch import Tensor

from radiance_kernels.common.launch import await_inputs, target_of
from radiance_kernels.moe.grouping import Gemm, Grouped
from radiance_kernels.moe.weights import Experts, Router, gate_up_rows, scale_index

_COLUMNS = 16


@triton.jit(do_not_specialize=["shared_groups"])
def grouped_dot(
    out: tl.tensor,
    x: tl.tensor,
    table: tl.tensor,
    shared_groups: tl.tensor,
    routed: tl.tensor,
    shared: tl.tensor,
    routed_scale: tl.tensor,
    shared_scale: tl.tensor,
    router: tl.tensor,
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
    """`TILE` rows of one group's expert. `INTERLEAVE` is None for down. Activations get the type of `router`."""
    # vLLM quantises down's input to FP8 straight from float32, so it may lie beyond float16's range.
    SHRINKS: tl.constexpr = INTERLEAVE is None and router.dtype.element_ty == tl.float16
    await_inputs(PDL)
    entry = tl.load(table + tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    expert, is_shared = tl.max(entry) >> 16, tl.program_id(1) < shared_groups
    if expert >= 0:
        row = tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]
        if INTERLEAVE is not None:
            of_gate, of_up = gate_up_rows(row // 2, is_shared, ROWS // 2, INTERLEAVE)
            row = tl.where(row % 2 == 0, of_gate, of_up)
        row += expert * ROWS
        weights = tl.multiple_of(tl.where(is_shared, shared, routed), 16) + row.to(tl.int64) * DEPTH
        starts = x + (entry & 0xFFFF) // PAIRS_A_ROW * DEPTH
        total = tl.zeros([COLUMNS, TILE], tl.float32)
        for first in range(0, DEPTH, STEP):
            at = first + tl.arange(0, STEP)
            values = tl.load(starts + at[None, :], entry >= 0, 0.0)
            if SHRINKS:
                excess = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True) * 2.0**-15, 1.0)
                values /= excess
            values = values.to(router.dtype.element_ty)
            product = tl.dot(values, tl.load(weights + at[:, None]).to(values.dtype))
            if SHRINKS:
                product *= excess
            if SCALE_ROWS:
                scales = tl.where(is_shared, shared_scale, routed_scale)
                product *= tl.load(scales + scale_index(row, first, DEPTH, SCALE_ROWS))
            total += product
        if INTERLEAVE is not None:
            gate, up = tl.split(total.reshape(COLUMNS, TILE // 2, 2))
            total = gate * tl.sigmoid(gate) * up
        column = tl.program_id(0) * total.shape[1] + tl.arange(0, total.shape[1])[None, :]
        tl.store(out + (entry & 0xFFFF) * (ROWS // TILE * total.shape[1]) + column, total, entry >= 0)


def launch(router: Router, routed: Experts, shared: Experts | None, tokens: int) -> Grouped:
    target = target_of(router.weight.device)

    def gemm(name: str, interleave: int | None, pairs_a_row: int) -> Gemm:
        both = [
            getattr(each, field) for field in (name, f"{name}_scale") for each in (routed, shared or routed)
        ]
        _, rows, depth = both[0].shape
        tile = math.gcd(rows, 64)
        sizes = rows, depth, routed.scale_rows, interleave, pairs_a_row, _COLUMNS, tile, math.gcd(depth, 128)

        def run(out: Tensor, x: Tensor, table: Tensor, shared_groups: int) -> None:
            grouped_dot[rows // tile, len(table)](
                out, x, table, shared_groups, *both, router.weight, *sizes, target.pdl, **target.options
            )

        return run

    gemms = gemm("gate_up", routed.interleave, router.pairs), gemm("down", None, 1)
    return Grouped(router, routed.down.shape[2], gemms, tokens, _COLUMNS)
