"""The Hopper GEMM's device code, in Gluon. Weights are wgmma's register operand, so tokens are its columns.

One warp has TMA fill a ring of stages. TMA reads zeros beyond any edge, so only the stores are masked.
A group of four warps multiplies 64 rows. Groups share the activations and drift apart, so one decodes while
another multiplies.

With slices, the warps of a group share 16 or 32 rows and each takes a part of K. Every slice of a token is then
a column of its own, and each warp keeps the columns of its slice. That wastes multiplications, which a few
tokens leave idle, and gives a narrow layer enough programs.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from radiance_kernels.gemm.mxfp4.fragments import decode, shift_layout
from radiance_kernels.gemm.pipeline import WARPS, accumulator_layout, advance, await_inputs, barrier

LOADER_REGISTERS = gl.constexpr(24)


@gluon.jit
def _fetch_weights(
    sources: gl.tuple, ring: gl.tuple, slot: gl.tensor, step: gl.tensor, wanted: gl.tensor
) -> None:
    """Also announces the bytes of the step's activations."""
    words, shifts, q, full, _ = ring
    GROUPS: gl.constexpr = words.shape[0] // q.shape[0]
    DEPTH: gl.constexpr = q.shape[2]
    arrival = full.index(slot)
    mbarrier.expect(arrival, GROUPS * WARPS * (DEPTH * 8 + DEPTH // 4) + q.shape[1] * DEPTH, wanted)
    for group in gl.static_range(GROUPS):
        tile, at = (gl.program_id(1) * GROUPS + group) * WARPS, slot * GROUPS + group
        tma.async_copy_global_to_shared(
            sources[0], [tile, step * (DEPTH // 64), 0], arrival, words.index(at), wanted
        )
        tma.async_copy_global_to_shared(
            sources[1], [tile, step * (DEPTH // 16)], arrival, shifts.index(at), wanted
        )


@gluon.jit
def _fetch_tokens(
    sources: gl.tuple, ring: gl.tuple, slot: gl.tensor, step: gl.tensor, wanted: gl.tensor
) -> None:
    _, _, q, full, _ = ring
    at = [gl.program_id(0) * q.shape[1], step * q.shape[2]]
    tma.async_copy_global_to_shared(sources[2], at, full.index(slot), q.index(slot), wanted)


@gluon.jit
def _load(sources: gl.tuple, ring: gl.tuple, steps: gl.tensor) -> None:
    """The loader warp. Weights do not depend on the previous kernel, so they start before it has ended."""
    STAGES: gl.constexpr = ring[2].shape[0]
    first = gl.program_id(2) * steps
    for stage in gl.static_range(STAGES):
        _fetch_weights(sources, ring, stage, first + stage, stage < steps)
    await_inputs()
    for stage in gl.static_range(STAGES):
        _fetch_tokens(sources, ring, stage, first + stage, stage < steps)
    slot, phase = gl.to_tensor(0), gl.to_tensor(0)
    for step in range(first + STAGES, first + steps):
        mbarrier.wait(ring[4].index(slot), phase)
        _fetch_weights(sources, ring, slot, step, True)
        _fetch_tokens(sources, ring, slot, step, True)
        slot, phase = advance(slot, phase, STAGES)


@gluon.jit
def _multiply(ring: gl.tuple, job: gl.tuple, SLICES: gl.constexpr, GROUP: gl.constexpr) -> None:
    """One group's work."""
    words, shifts, q, full, empty = ring
    out, row_scale, token_scale, bias, tokens, rows, steps = job
    STAGES: gl.constexpr = q.shape[0]
    COLUMNS: gl.constexpr = q.shape[1]
    DEPTH: gl.constexpr = q.shape[2]
    GROUPS: gl.constexpr = words.shape[0] // STAGES
    ROWS: gl.constexpr = WARPS * 16 // SLICES
    TOKENS: gl.constexpr = COLUMNS // SLICES
    LAYOUT: gl.constexpr = accumulator_layout(COLUMNS)
    first_row, first_token = (gl.program_id(1) * GROUPS + GROUP) * ROWS, gl.program_id(0) * TOKENS
    line = gl.arange(0, WARPS * 16, gl.SliceLayout(1, LAYOUT))
    column = gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    row = first_row + line // (16 * SLICES) * 16 + line % 16
    by_row = gl.load(row_scale + row, row < rows, 0.0)
    await_inputs()
    # The scales of many tokens wait out the loop in a register or two, and reach their threads afterwards.
    SPREAD: gl.constexpr = gl.BlockedLayout([1], [32], [WARPS], [0])
    token = first_token + (column if COLUMNS <= 32 else gl.arange(0, COLUMNS, SPREAD)) // SLICES
    by_token = gl.load(token_scale + token, token < tokens, 0.0)

    total = gl.zeros([WARPS * 16, COLUMNS], gl.float32, LAYOUT)
    slot, phase = gl.to_tensor(0), gl.to_tensor(0)
    for _ in range(steps):
        mbarrier.wait(full.index(slot), phase)
        codes = words.index(slot * GROUPS + GROUP).load(
            gl.BlockedLayout([1, 1, 4], [1, 1, 32], [WARPS, 1, 1], [2, 1, 0])
        )
        weights = decode(codes, shifts.index(slot * GROUPS + GROUP).load(shift_layout(DEPTH)), DEPTH, COLUMNS)
        pending = hopper.warpgroup_mma(weights, q.index(slot).permute([1, 0]), total, is_async=True)
        total = hopper.warpgroup_mma_wait(0, [pending])
        barrier()
        mbarrier.arrive(empty.index(slot))
        slot, phase = advance(slot, phase, STAGES)

    total = total * by_row[:, None] * gl.convert_layout(by_token, gl.SliceLayout(0, LAYOUT))[None, :]
    if SLICES > 1:
        total = gl.where((line // 16 % SLICES)[:, None] == (column % SLICES)[None, :], total, 0.0)
        total = gl.sum(gl.sum(total.reshape([WARPS // SLICES, SLICES, 16, TOKENS, SLICES]), 4), 1)
        total = total.reshape([ROWS, TOKENS])
    _store(
        out + gl.program_id(2).to(gl.int64) * tokens * rows, total, bias, first_token, tokens, first_row, rows
    )


@gluon.jit
def _store(
    out: gl.tensor,
    total: gl.tensor,
    bias: gl.tensor,
    first_token: gl.tensor,
    tokens: gl.tensor,
    first_row: gl.tensor,
    rows: gl.tensor,
) -> None:
    ROWS: gl.constexpr = total.shape[0]
    TOKENS: gl.constexpr = total.shape[1]
    if bias is not None:
        at = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, total.type.layout))
        total += gl.load(bias + at, at < rows, 0.0).to(gl.float32)[:, None]
    result = total.to(out.dtype.element_ty)
    # Eight threads hold eight neighbouring rows. That fills a sector with fp32, and half of one with 16 bits.
    if TOKENS >= 16 and result.dtype != gl.float32:
        ALONG_ROWS: gl.constexpr = gl.BlockedLayout([8, 1], [ROWS // 8, 256 // ROWS], [1, WARPS], [0, 1])
        result = gl.convert_layout(result, ALONG_ROWS)
    row = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, result.type.layout))[:, None]
    token = first_token + gl.arange(0, TOKENS, gl.SliceLayout(0, result.type.layout))[None, :]
    gl.store(out + token.to(gl.int64) * rows + row, result, (token < tokens) & (row < rows))


@gluon.jit(do_not_specialize=["tokens", "steps"])
def mxfp4_wgmma(
    out: gl.tensor,
    words: tma.tensor_descriptor,
    shifts: tma.tensor_descriptor,
    q: tma.tensor_descriptor,
    row_scale: gl.tensor,
    token_scale: gl.tensor,
    bias: gl.tensor,
    tokens: gl.tensor,
    rows: gl.tensor,
    steps: gl.tensor,
    STAGES: gl.constexpr,
    SLICES: gl.constexpr,
    GROUPS: gl.constexpr,
    REGISTERS: gl.constexpr,
) -> None:
    """The grid is tokens by rows by parts of K, and `out` is [parts, tokens, rows]."""
    DEPTH: gl.constexpr = q.block_type.shape[1]
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    ring = (
        gl.allocate_shared_memory(gl.int32, [STAGES * GROUPS, WARPS, DEPTH // 64, 128], words.layout),
        gl.allocate_shared_memory(gl.int32, [STAGES * GROUPS, WARPS, DEPTH // 16], shifts.layout),
        gl.allocate_shared_memory(gl.float8e4nv, [STAGES, q.block_type.shape[0], DEPTH], q.layout),
        full,
        empty,
    )
    for slot in gl.static_range(STAGES):
        mbarrier.init(full.index(slot), 1)
        mbarrier.init(empty.index(slot), GROUPS)
    hopper.fence_async_shared()
    sources, job = (words, shifts, q), (out, row_scale, token_scale, bias, tokens, rows, steps)
    if GROUPS == 1:
        gl.warp_specialize(
            [(_multiply, (ring, job, SLICES, 0)), (_load, (sources, ring, steps))],
            [1],
            [LOADER_REGISTERS],
        )
    elif GROUPS == 2:
        gl.warp_specialize(
            [
                (_multiply, (ring, job, SLICES, 0)),
                (_multiply, (ring, job, SLICES, 1)),
                (_load, (sources, ring, steps)),
            ],
            [WARPS, 1],
            [REGISTERS, LOADER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (ring, job, SLICES, 0)),
                (_multiply, (ring, job, SLICES, 1)),
                (_multiply, (ring, job, SLICES, 2)),
                (_load, (sources, ring, steps)),
            ],
            [WARPS, WARPS, 1],
            [REGISTERS, REGISTERS, LOADER_REGISTERS],
        )
