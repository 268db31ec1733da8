"""The Hopper pipeline that every weight format shares, in Gluon. Tokens are wgmma's columns.

One warp has TMA fill a ring of stages. It starts on the weights while earlier kernels still run, which is how
these GEMMs gain on a library's. TMA reads zeros beyond any edge, so only the stores are masked. A group of four
warps multiplies one tile of rows. Groups share the activations and drift apart, so one decodes while another
multiplies.

A format supplies up to three tensor descriptors for its weights, and three functions:

    BEGIN(job, first_row, first_token, COLUMNS, DEPTH, SLICES, BLOCKS) -> total, scales
    STEP(stage, q, total, scales, step) -> total
    FINISH(job, total, scales, first_row, first_token, SLICES)

`BEGIN` must call `await_inputs` before it reads anything but weights. The activations are FP8 with scales, or
have 16 bits and none: `wide` has what the formats of the second kind share.
"""

import functools
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

WARPS = gl.constexpr(4)  # that issue one wgmma together
LOADER_REGISTERS = gl.constexpr(24)
barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # its name in Triton 3.6
shared_layout = functools.cache(gl.NVMMASharedLayout)


class Job(NamedTuple):
    """The kernel's arguments, as a format's functions see them."""

    out: gl.tensor  # [parts of K, tokens, rows]
    weight_scale: gl.tensor
    weight_stride: gl.tensor  # between the scales of neighbouring rows, or blocks of rows
    token_scale: gl.tensor
    token_stride: gl.tensor
    block_stride: gl.tensor  # between a token's scales, if it has one for each block of K
    bias: gl.tensor
    tokens: gl.tensor
    rows: gl.tensor
    depth: gl.tensor
    steps: gl.tensor  # of this program
    first_step: gl.tensor
    x: gl.tensor  # 16-bit activations, [tokens, depth], for a format that reads some of them itself
    side: gl.tuple  # further tensors of the format


@gluon.constexpr_function
def accumulator_layout(columns: int, bits: int = 8) -> gl.NVMMADistributedLayout:
    """`bits` is the width of the operands."""
    return gl.NVMMADistributedLayout([3, 0], [WARPS.value, 1], [16, columns, 256 // bits])


@gluon.jit
def await_inputs() -> None:
    """Waits for the previous kernel before it lets the next start, so the next overlaps only this GEMM."""
    gl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], gl.int32, False, 1)
    gl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], gl.int32, False, 1)


@gluon.jit
def advance(slot: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> gl.tuple:
    wraps = slot == STAGES - 1
    return gl.where(wraps, 0, slot + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def _fetch_weights(
    weights: gl.tuple,
    ring: gl.tuple,
    slot: gl.tensor,
    step: gl.tensor,
    wanted: gl.tensor,
    BYTES: gl.constexpr,
) -> None:
    """Starts one stage's copies. The barrier is told to expect the bytes of its activations too."""
    held, q, full, _ = ring
    GROUPS: gl.constexpr = held[0].shape[0] // q.shape[0]
    arrival = full.index(slot)
    mbarrier.expect(arrival, BYTES, wanted)
    for group in gl.static_range(GROUPS):
        tile = gl.program_id(1) * GROUPS + group
        for i in gl.static_range(len(weights)):
            stage = held[i].index(slot * GROUPS + group)
            row, column = tile * stage.shape[0], step * stage.shape[1]
            if len(stage.shape) == 3:
                tma.async_copy_global_to_shared(weights[i], [row, column, 0], arrival, stage, wanted)
            else:
                tma.async_copy_global_to_shared(weights[i], [row, column], arrival, stage, wanted)


@gluon.jit
def _fetch_tokens(
    source: tma.tensor_descriptor, ring: gl.tuple, slot: gl.tensor, step: gl.tensor, wanted: gl.tensor
) -> None:
    _, q, full, _ = ring
    at = [gl.program_id(0) * q.shape[1], step * q.shape[2]]
    tma.async_copy_global_to_shared(source, at, full.index(slot), q.index(slot), wanted)


@gluon.jit
def _load(
    weights: gl.tuple,
    q: tma.tensor_descriptor,
    ring: gl.tuple,
    steps: gl.tensor,
    BYTES: gl.constexpr,
) -> None:
    """The loader warp. Weights do not depend on the previous kernel, so they start before it has ended."""
    STAGES: gl.constexpr = ring[1].shape[0]
    first = gl.program_id(2) * steps
    for stage in gl.static_range(STAGES):
        _fetch_weights(weights, ring, stage, first + stage, stage < steps, BYTES)
    await_inputs()
    for stage in gl.static_range(STAGES):
        _fetch_tokens(q, ring, stage, first + stage, stage < steps)
    slot, phase = gl.to_tensor(0), gl.to_tensor(0)
    for step in range(first + STAGES, first + steps):
        mbarrier.wait(ring[3].index(slot), phase)
        _fetch_weights(weights, ring, slot, step, True, BYTES)
        _fetch_tokens(q, ring, slot, step, True)
        slot, phase = advance(slot, phase, STAGES)


@gluon.jit
def _multiply(
    ring: gl.tuple,
    job: Job,
    BEGIN: gl.constexpr,
    STEP: gl.constexpr,
    FINISH: gl.constexpr,
    ROWS: gl.constexpr,
    SLICES: gl.constexpr,
    BLOCKS: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    """One group's work."""
    held, q, full, empty = ring
    STAGES: gl.constexpr = q.shape[0]
    COLUMNS: gl.constexpr = q.shape[1]
    GROUPS: gl.constexpr = held[0].shape[0] // STAGES
    first_row = (gl.program_id(1) * GROUPS + GROUP) * ROWS
    first_token = gl.program_id(0) * (COLUMNS // SLICES)
    total, scales = BEGIN(job, first_row, first_token, COLUMNS, q.shape[2], SLICES, BLOCKS)
    slot, phase = gl.to_tensor(0), gl.to_tensor(0)
    for step in range(job.steps):
        mbarrier.wait(full.index(slot), phase)
        at = slot * GROUPS + GROUP
        total = STEP([plane.index(at) for plane in held], q.index(slot), total, scales, step)
        barrier()
        mbarrier.arrive(empty.index(slot))
        slot, phase = advance(slot, phase, STAGES)
    FINISH(job, total, scales, first_row, first_token, SLICES)


@gluon.jit
def stages_for(source: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    BOX: gl.constexpr = source.block_type.shape
    if len(BOX) == 3:
        stages = gl.allocate_shared_memory(source.dtype, [COUNT, BOX[0], BOX[1], BOX[2]], source.layout)
    else:
        stages = gl.allocate_shared_memory(source.dtype, [COUNT, BOX[0], BOX[1]], source.layout)
    return stages


@gluon.jit(
    do_not_specialize=["weight_stride", "token_stride", "block_stride", "tokens", "depth", "steps"],
    do_not_specialize_on_alignment=["weight_scale", "token_scale", "bias"],
)
def wgmma_pipeline(
    out: gl.tensor,
    q: tma.tensor_descriptor,
    token_scale: gl.tensor,
    token_stride: gl.tensor,
    block_stride: gl.tensor,
    x: gl.tensor,
    bias: gl.tensor,
    tokens: gl.tensor,
    rows: gl.tensor,
    weights: tma.tensor_descriptor,
    second: tma.tensor_descriptor,
    third: tma.tensor_descriptor,
    weight_scale: gl.tensor,
    weight_stride: gl.tensor,
    side: gl.tuple,
    depth: gl.tensor,
    steps: gl.tensor,
    BEGIN: gl.constexpr,
    STEP: gl.constexpr,
    FINISH: gl.constexpr,
    ROWS: gl.constexpr,
    SLICES: gl.constexpr,
    BLOCKS: gl.constexpr,
    GROUPS: gl.constexpr,
    STAGES: gl.constexpr,
    BYTES: gl.constexpr,
    REGISTERS: gl.constexpr,
) -> None:
    """The grid is tokens by rows by parts of K. A group has `ROWS` rows, and a stage `BYTES` bytes."""
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    sources: gl.tuple = (weights,)
    if second is not None:
        sources += (second,)
    if third is not None:
        sources += (third,)
    ring = ([stages_for(source, STAGES * GROUPS) for source in sources], stages_for(q, STAGES), full, empty)
    for slot in gl.static_range(STAGES):
        mbarrier.init(full.index(slot), 1)
        mbarrier.init(empty.index(slot), GROUPS)
    hopper.fence_async_shared()
    job = Job(
        *(out, weight_scale, weight_stride, token_scale, token_stride, block_stride, bias),
        *(tokens, rows, depth, steps, gl.program_id(2) * steps, x, side),
    )
    if GROUPS == 1:
        gl.warp_specialize(
            [
                (_multiply, (ring, job, BEGIN, STEP, FINISH, ROWS, SLICES, BLOCKS, 0)),
                (_load, (sources, q, ring, steps, BYTES)),
            ],
            [1],
            [LOADER_REGISTERS],
        )
    elif GROUPS == 2:
        gl.warp_specialize(
            [
                (_multiply, (ring, job, BEGIN, STEP, FINISH, ROWS, SLICES, BLOCKS, 0)),
                (_multiply, (ring, job, BEGIN, STEP, FINISH, ROWS, SLICES, BLOCKS, 1)),
                (_load, (sources, q, ring, steps, BYTES)),
            ],
            [WARPS, 1],
            [REGISTERS, LOADER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (ring, job, BEGIN, STEP, FINISH, ROWS, SLICES, BLOCKS, 0)),
                (_multiply, (ring, job, BEGIN, STEP, FINISH, ROWS, SLICES, BLOCKS, 1)),
                (_multiply, (ring, job, BEGIN, STEP, FINISH, ROWS, SLICES, BLOCKS, 2)),
                (_load, (sources, q, ring, steps, BYTES)),
            ],
            [WARPS, WARPS, 1],
            [REGISTERS, REGISTERS, LOADER_REGISTERS],
        )
