"""The grouped GEMM of 4-bit experts on Hopper, in Gluon, for groups of a few tokens.

As in `moe.pipeline`, the group's tokens stay in shared memory and TMA fills a ring with weights. Each stage goes
through the dense GEMM's decoder.
"""

import math

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from radiance_kernels.gemm.pipeline import WARPS, accumulator_layout, await_inputs, barrier, stages_for
from radiance_kernels.gemm.plans import Plan
from radiance_kernels.gemm.w4a16 import Weights
from radiance_kernels.gemm.w4a16.hopper import decoder
from radiance_kernels.moe.four_bit.weights import RUN
from radiance_kernels.moe.grouping import Gemm
from radiance_kernels.moe.pipeline import hold_tokens, store_pairs

_TILE = gl.constexpr(2 * RUN)
_STAGE_DEPTH, _STAGES = 256, 6


@gluon.jit
def _fetch(sources: gl.tuple, ring: gl.tuple, tile: gl.tensor, step: gl.tensor, BYTES: gl.constexpr) -> None:
    """`tile` counts through all experts. The codes have a third axis."""
    planes, full = ring
    slot = step % full.shape[0]
    arrival = full.index(slot)
    mbarrier.expect(arrival, BYTES)
    for i in gl.static_range(len(sources)):
        stage, row, column = planes[i].index(slot), tile * WARPS, step * planes[i].shape[2]
        if i == 0:
            tma.async_copy_global_to_shared(sources[i], [row, column, 0], arrival, stage)
        else:
            tma.async_copy_global_to_shared(sources[i], [row, column], arrival, stage)


@gluon.jit
def four_bit_gemm(
    out: gl.tensor,
    x: gl.tensor,
    table: gl.tensor,
    codes: tma.tensor_descriptor,
    scales: tma.tensor_descriptor,
    zeros: tma.tensor_descriptor,
    row_scale: gl.tensor,
    STEP: gl.constexpr,
    ROWS: gl.constexpr,
    DEPTH: gl.constexpr,
    INTERLEAVE: gl.constexpr,
    PAIRS_A_ROW: gl.constexpr,
    TYPE: gl.constexpr,
    COLUMNS: gl.constexpr,
    LENGTH: gl.constexpr,
    STAGES: gl.constexpr,
    BYTES: gl.constexpr,
) -> None:
    """One tile of one group's expert. A stage has `LENGTH` columns, and `INTERLEAVE` is None for down.

    Down's table was finished before the first GEMM let it start, so down fetches weights before it waits.
    """
    SUMS: gl.constexpr = accumulator_layout(COLUMNS, 16)
    READ: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [WARPS, 1], [1, 0])
    sources: gl.tuple = (codes, scales)
    if zeros is not None:
        sources += (zeros,)
    planes = [stages_for(source, STAGES) for source in sources]
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(STAGES):
        mbarrier.init(full.index(slot), 1)
    hopper.fence_async_shared()
    if INTERLEAVE is not None:
        await_inputs()

    table += gl.program_id(1) * COLUMNS
    entries = gl.load(table + gl.arange(0, COLUMNS, gl.SliceLayout(0, SUMS)))
    readers = gl.load(table + gl.arange(0, COLUMNS, gl.SliceLayout(1, READ)))[:, None]
    expert = gl.max(entries, 0) >> 16
    if expert >= 0:
        tile = expert * (ROWS // _TILE) + gl.program_id(0)
        for early in range(STAGES):
            _fetch(sources, (planes, full), tile, early, BYTES)
        if row_scale is not None:
            by_row = gl.load(row_scale + tile * _TILE + gl.arange(0, _TILE, gl.SliceLayout(1, SUMS)))
        if INTERLEAVE is None:
            await_inputs()
        held = gl.allocate_shared_memory(
            TYPE, [DEPTH // LENGTH, COLUMNS, LENGTH], gl.NVMMASharedLayout(128, 16, 2)
        )
        hold_tokens(held, None, x + (readers & 0xFFFF) // PAIRS_A_ROW * DEPTH, readers >= 0)
        total = gl.zeros([_TILE, COLUMNS], gl.float32, SUMS)
        for step in range(DEPTH // LENGTH):
            mbarrier.wait(full.index(step % STAGES), step // STAGES % 2)
            total = STEP(
                [plane.index(step % STAGES) for plane in planes], held.index(step), total, None, step
            )
            if step + STAGES < DEPTH // LENGTH:
                barrier()
                _fetch(sources, (planes, full), tile, step + STAGES, BYTES)
        if row_scale is not None:
            total *= by_row[:, None]
        store_pairs(out, total, entries, gl.program_id(0), INTERLEAVE, ROWS)
    elif INTERLEAVE is None:
        await_inputs()


def gemm(
    weights: Weights, rows: int, gated: bool, pairs_a_row: int, dtype: torch.dtype, columns: int
) -> Gemm:
    """An expert has `rows` rows, and its depth is a multiple of 128."""
    length = math.gcd(weights.depth, _STAGE_DEPTH)
    plan = Plan(columns, 1, length, min(_STAGES, weights.depth // length))
    dense, kind = decoder(plan, weights), gl.bfloat16 if dtype == torch.bfloat16 else gl.float16
    arguments = (
        *(*dense.weights, None)[:3],
        *(weights.row_scale, dense.functions[1], rows, weights.depth, RUN if gated else None, pairs_a_row),
        *(kind, columns, length, plan.stages, dense.weight_bytes),
    )

    def run(out: Tensor, x: Tensor, table: Tensor, shared_groups: int) -> None:
        four_bit_gemm[rows // _TILE.value, len(table)](
            out, x, table, *arguments, num_warps=WARPS.value, launch_pdl=True
        )

    return run
