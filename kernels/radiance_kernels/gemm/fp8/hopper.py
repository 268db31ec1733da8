"""The FP8 GEMM in Gluon. A program streams 64 rows of weights past all the tokens, which are wgmma's columns.

It gains on a library's GEMM by filling its stages with weights while the kernels before it still run.
"""

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from radiance_kernels.gemm.pipeline import (
    WARPS,
    accumulator_layout,
    advance,
    await_inputs,
    barrier,
    shared_layout,
)

_ROWS, _DEPTH = 64, 256  # of the weights in a stage


def _stages(columns: int, programs: int) -> int:
    """A program that has an SM to itself takes most of its shared memory. Others leave room for neighbours."""
    if programs <= 128:
        return 200 * 1024 // ((_ROWS + columns) * _DEPTH)
    return 5 if columns <= 16 else 3


def multiply(
    out: Tensor, q: Tensor, by_token: Tensor, weight: Tensor, by_row: Tensor, bias: Tensor | None
) -> None:
    tokens, rows = out.shape
    columns = max(8, triton.next_power_of_2(tokens))
    programs, layout = triton.cdiv(rows, _ROWS), shared_layout(128, 8, 2)
    _fp8_wgmma[programs,](
        out,
        TensorDescriptor.from_tensor(weight, [_ROWS, _DEPTH], layout),
        TensorDescriptor.from_tensor(q, [columns, _DEPTH], layout),
        *(by_row, by_row.stride(0), by_token, by_token.stride(0), bias),
        *(tokens, rows, triton.cdiv(q.shape[1], _DEPTH), _stages(columns, programs)),
        num_warps=WARPS.value,
        launch_pdl=True,
    )


@gluon.jit
def _fetch(
    source: tma.tensor_descriptor,
    first: gl.tensor,
    step: gl.tensor,
    arrival: gl.shared_memory_descriptor,
    stage: gl.shared_memory_descriptor,
    wanted: gl.tensor,
) -> None:
    """TMA reads zeros beyond any edge."""
    tma.async_copy_global_to_shared(source, [first, step * stage.shape[1]], arrival, stage, wanted)


@gluon.jit(
    do_not_specialize=["row_stride", "token_stride", "tokens", "rows", "steps"],
    do_not_specialize_on_alignment=["row_scale", "token_scale", "bias"],
)
def _fp8_wgmma(
    out: gl.tensor,
    weights: tma.tensor_descriptor,
    q: tma.tensor_descriptor,
    row_scale: gl.tensor,
    row_stride: gl.tensor,
    token_scale: gl.tensor,
    token_stride: gl.tensor,
    bias: gl.tensor,
    tokens: gl.tensor,
    rows: gl.tensor,
    steps: gl.tensor,
    STAGES: gl.constexpr,
) -> None:
    ROWS: gl.constexpr = weights.block_type.shape[0]
    COLUMNS: gl.constexpr = q.block_type.shape[0]
    DEPTH: gl.constexpr = q.block_type.shape[1]
    BYTES: gl.constexpr = (ROWS + COLUMNS) * DEPTH
    LAYOUT: gl.constexpr = accumulator_layout(COLUMNS)
    held = gl.allocate_shared_memory(gl.float8e4nv, [STAGES, ROWS, DEPTH], weights.layout)
    inputs = gl.allocate_shared_memory(gl.float8e4nv, [STAGES, COLUMNS, DEPTH], q.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), 1)
    hopper.fence_async_shared()

    first = gl.program_id(0) * ROWS
    for stage in gl.static_range(STAGES):
        mbarrier.expect(full.index(stage), BYTES, stage < steps)
        _fetch(weights, first, stage, full.index(stage), held.index(stage), stage < steps)
    row = first + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    by_row = gl.load(row_scale + row * row_stride, row < rows, 0.0)
    await_inputs()
    for stage in gl.static_range(STAGES):
        _fetch(q, 0, stage, full.index(stage), inputs.index(stage), stage < steps)
    token = gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    by_token = gl.load(token_scale + token * token_stride, token < tokens, 0.0)

    zeros = gl.zeros([ROWS, COLUMNS], gl.float32, LAYOUT)
    total = zeros
    slot, phase = gl.to_tensor(0), gl.to_tensor(0)
    for later in range(STAGES, steps + STAGES):
        mbarrier.wait(full.index(slot), phase)
        # The tensor cores keep few bits of an FP8 sum, so each stage starts one of its own.
        operands = held.index(slot), inputs.index(slot).permute([1, 0])
        pending = hopper.warpgroup_mma(operands[0], operands[1], zeros, use_acc=False, is_async=True)
        total += hopper.warpgroup_mma_wait(0, [pending])
        barrier()
        mbarrier.expect(full.index(slot), BYTES, later < steps)
        _fetch(weights, first, later, full.index(slot), held.index(slot), later < steps)
        _fetch(q, 0, later, full.index(slot), inputs.index(slot), later < steps)
        slot, phase = advance(slot, phase, STAGES)

    total = total * by_row[:, None] * by_token[None, :]
    if bias is not None:
        total += gl.load(bias + row, row < rows, 0.0).to(gl.float32)[:, None]
    inside = (row < rows)[:, None] & (token < tokens)[None, :]
    gl.store(out + token[None, :] * rows + row[:, None], total.to(out.dtype.element_ty), inside)
