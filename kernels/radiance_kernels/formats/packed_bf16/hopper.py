"""Packed BF16 on the Hopper pipeline. The decoded weights are wgmma's register operand.

TMA brings the two planes. A stage is a block of 128 columns, or half of one where many tokens leave room for only
two whole ones. A group copies each step's header into shared memory before it starts, so a block without
exceptions costs one load and one branch.
"""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from radiance_kernels.formats.packed_bf16 import instructions
from radiance_kernels.formats.packed_bf16.layout import BLOCK_COLUMNS, UNIT_COLUMNS, Parts
from radiance_kernels.gemm import wide
from radiance_kernels.gemm.epilogue import store, sum_slices
from radiance_kernels.gemm.hopper import Decoder
from radiance_kernels.gemm.pipeline import WARPS, Job, accumulator_layout, await_inputs, shared_layout
from radiance_kernels.gemm.plans import Plan

_CHUNK = gl.constexpr(32)  # steps whose headers a warp reads at once
_BLOCK, _UNIT = gl.constexpr(BLOCK_COLUMNS), gl.constexpr(UNIT_COLUMNS)
_APPLY_TO_HALF, _APPLY_TO_WHOLE = (gl.constexpr(instructions.apply_exceptions(units)) for units in (1, 2))
_HALF_OPERANDS, _WHOLE_OPERANDS = (gl.constexpr(instructions.operands(units)) for units in (1, 2))
_INTERLEAVE = gl.constexpr(instructions.INTERLEAVE)


@gluon.constexpr_function
def _only_axis(axis: int) -> gl.SliceLayout:
    layout = wide.BY_THREAD.value
    for other in reversed(range(5)):
        layout = layout if other == axis else gl.SliceLayout(other, layout)
    return layout


@gluon.jit
def _begin(
    job: Job,
    first_row: gl.tensor,
    first_token: gl.tensor,
    COLUMNS: gl.constexpr,
    DEPTH: gl.constexpr,
    SLICES: gl.constexpr,
    BLOCKS: gl.constexpr,
) -> gl.tuple:
    """Each slice of a tile counts as a tile of its own, as it does for TMA."""
    headers, side, length = job.side
    CHUNKS: gl.constexpr = BLOCKS // _CHUNK
    HELD: gl.constexpr = gl.BlockedLayout([1, 4], [32, 1], [1, WARPS], [1, 0])
    tiles, blocks = gl.cdiv(job.rows, 16), gl.cdiv(job.depth // SLICES, _BLOCK)
    first_steps = job.first_step + gl.arange(0, _CHUNK, gl.SliceLayout(1, HELD))[:, None]
    word = gl.arange(0, WARPS * 4, gl.SliceLayout(0, HELD))[None, :]
    tile = first_row // 16 * SLICES + word // 4
    found: gl.tuple = ()
    for chunk in gl.static_range(CHUNKS):
        block = (first_steps + chunk * _CHUNK) // (_BLOCK // DEPTH)
        inside = (block < blocks) & (tile < tiles * SLICES)
        found += (gl.load(headers + (tile * blocks + block) * 4 + word % 4, inside, 0),)

    warp = gl.arange(0, WARPS, _only_axis(0))[:, None, None, None, None]
    row = first_row + warp // SLICES * 16 + gl.arange(0, 8, _only_axis(2))[None, None, :, None, None]
    bases = side.to(gl.pointer_type(gl.uint8)) + row
    upper = gl.load(bases, row < tiles * 16, 0).to(gl.int32) * 0x01010101
    lower = gl.load(bases + 8, row < tiles * 16, 0).to(gl.int32) * 0x01010101

    table = gl.allocate_shared_memory(
        gl.int32, [CHUNKS, _CHUNK, WARPS * 4], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    )
    for chunk in gl.static_range(CHUNKS):
        table.index(chunk).store(found[chunk])
    by_step = table._reinterpret(gl.int32, [BLOCKS, WARPS * 4], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    await_inputs()
    total = gl.zeros([WARPS * 16, COLUMNS], gl.float32, accumulator_layout(COLUMNS, 16))
    return total, (by_step, upper, lower, side.to(gl.int64), length, job.first_step)


@gluon.jit
def _step(
    stage: gl.tuple, x: gl.shared_memory_descriptor, total: gl.tensor, held: gl.tuple, step: gl.tensor
) -> gl.tensor:
    by_step, upper_base, lower_base, side, length, first_step = held
    UNITS: gl.constexpr = x.shape[1] // _UNIT
    BY_WARP: gl.constexpr = gl.DistributedLinearLayout([[1], [2]], [[0]] * 5, [[4], [8]], [], [WARPS * 4])
    header = by_step.index(step).load(BY_WARP).reshape([WARPS, 1, 1, 1, 4])
    header = gl.convert_layout(header, wide.BY_THREAD, assert_trivial=True)
    codes = wide.load_by_thread(stage[1]).to(gl.uint32)
    upper = (codes & 0x87878787).to(gl.int32) + upper_base
    lower = (((codes << 4) | (codes >> 28)) & 0x87878787).to(gl.int32) + lower_base
    start = (first_step + step) % 2 * 256 if UNITS == 1 else gl.to_tensor(0)
    APPLY: gl.constexpr = _APPLY_TO_HALF if UNITS == 1 else _APPLY_TO_WHOLE
    OPERANDS: gl.constexpr = _HALF_OPERANDS if UNITS == 1 else _WHOLE_OPERANDS
    upper, lower = gl.inline_asm_elementwise(
        APPLY, OPERANDS, (upper, lower, header, side, length, start), (gl.int32, gl.int32), True, 4 * UNITS
    )
    lows = (
        wide.load_by_thread(stage[0]).reshape([WARPS, UNITS, 2, 8, 4, 4]).permute([0, 1, 3, 4, 5, 2]).split()
    )
    first, third = _interleave(lows[0], upper)
    second, fourth = _interleave(lows[1], lower)
    return wide.multiply((first, second, third, fourth), x, total)


@gluon.jit
def _interleave(low: gl.tensor, high: gl.tensor) -> gl.tuple:
    low = gl.convert_layout(low, wide.BY_THREAD, assert_trivial=True)
    return gl.inline_asm_elementwise(_INTERLEAVE, "=r,=r,r,r", (low, high), (gl.int32, gl.int32), True, 1)


@gluon.jit
def _finish(
    job: Job,
    total: gl.tensor,
    held: gl.tuple,
    first_row: gl.tensor,
    first_token: gl.tensor,
    SLICES: gl.constexpr,
) -> None:
    store(job, sum_slices(total, SLICES), first_row, first_token)


def decoder(plan: Plan, parts: Parts) -> Decoder:
    if plan.depth not in (UNIT_COLUMNS, BLOCK_COLUMNS):
        raise ValueError(f"packed BF16 needs stages of {UNIT_COLUMNS} or {BLOCK_COLUMNS} columns, not {plan}")
    tiles, units, layout = len(parts.low) * plan.slices, plan.depth // UNIT_COLUMNS, shared_layout(0, 32, 3)
    planes = (
        TensorDescriptor.from_tensor(parts.low.view(tiles, -1, 128), [WARPS.value, 2 * units, 128], layout),
        TensorDescriptor.from_tensor(parts.codes.view(tiles, -1, 128), [WARPS.value, units, 128], layout),
    )
    steps = triton.cdiv(parts.low.shape[1] // plan.slices, units * plan.parts)
    blocks = triton.cdiv(steps, _CHUNK.value) * _CHUNK.value
    return Decoder(
        (_begin, _step, _finish),
        planes,
        None,
        rows=64 // plan.slices,
        registers=-(-(plan.columns // 2 + 88) // 8) * 8,
        blocks=blocks,
        own_bytes=wide.EPILOGUE_BYTES + 64 * blocks,
        input_bytes=2,
        side=(parts.headers, parts.side, len(parts.side)),  # type: ignore[arg-type]
    )
