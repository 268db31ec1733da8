"""Both GEMMs of `Stored` experts for a few tokens on Hopper, in Gluon. A program streams some rows of one expert.

The group's tokens are wgmma's columns, and stay in shared memory. For FP8 weights they are quantised on the way
there, for each 128 values as in vLLM. TMA fills a ring of stages with weights. The unit is a panel of 64 rows by
128 bytes, which arrives as two halves, so that a tile of gate and up holds 32 rows of each.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from radiance_kernels.common.arithmetic import divide
from radiance_kernels.gemm.grouped.stack import gate_up_rows, scale_index
from radiance_kernels.gemm.grouped.table import expert_of, pair_of
from radiance_kernels.gemm.pipeline import WARPS, await_inputs, barrier

HALF = gl.constexpr(32)
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def _rows_of(
    tile: gl.tensor, line: gl.tensor, is_shared: gl.tensor, ROWS: gl.constexpr, INTERLEAVE: gl.constexpr
) -> gl.tuple:
    """The two rows of an expert that lie at `line` in the two halves of a tile."""
    if INTERLEAVE is None:
        first = tile * (2 * HALF) + line
        second = first + HALF
    else:
        first, second = gate_up_rows(tile * HALF + line, is_shared, ROWS // 2, INTERLEAVE)
    return first, second


@gluon.jit
def _fetch_halves(
    source: tma.tensor_descriptor, ring: gl.tuple, slot: gl.tensor, rows: gl.tuple, column: gl.tensor
) -> None:
    halves, full = ring
    PANELS: gl.constexpr = halves.shape[0] // (2 * full.shape[0])
    arrival = full.index(slot)
    mbarrier.expect(arrival, PANELS * 2 * HALF * 128)
    for half in gl.static_range(2):
        for panel in gl.static_range(PANELS):
            at = [rows[half], (column * PANELS + panel) * halves.shape[2]]
            tma.async_copy_global_to_shared(
                source, at, arrival, halves.index((slot * PANELS + panel) * 2 + half)
            )


@gluon.jit
def _fetch(
    job: gl.tuple,
    first_row: gl.tensor,
    step: gl.tensor,
    TILES: gl.constexpr,
    STEPS: gl.constexpr,
    ROWS: gl.constexpr,
    INTERLEAVE: gl.constexpr,
) -> None:
    """A tile takes `STEPS` stages."""
    routed, shared, is_shared, ring = job
    first, second = _rows_of(gl.program_id(0) * TILES + step // STEPS, 0, is_shared, ROWS, INTERLEAVE)
    slot, rows = step % ring[1].shape[0], (first_row + first, first_row + second)
    if is_shared:
        _fetch_halves(shared, ring, slot, rows, step % STEPS)
    else:
        _fetch_halves(routed, ring, slot, rows, step % STEPS)


@gluon.jit
def _fill_ring(
    job: gl.tuple,
    first_row: gl.tensor,
    TILES: gl.constexpr,
    STEPS: gl.constexpr,
    ROWS: gl.constexpr,
    INTERLEAVE: gl.constexpr,
) -> None:
    for step in range(job[3][1].shape[0]):
        _fetch(job, first_row, step, TILES, STEPS, ROWS, INTERLEAVE)


@gluon.jit
def hold_tokens(
    held: gl.shared_memory_descriptor,
    token_scales: gl.shared_memory_descriptor,
    starts: gl.tensor,
    live: gl.tensor,
) -> None:
    """Copy the rows at `starts` to `held`, [panels, columns, 128 bytes]. As many loads overlap as registers allow."""
    PANELS: gl.constexpr = held.shape[0]
    LENGTH: gl.constexpr = held.shape[2]
    BATCH: gl.constexpr = (
        4096 * 8 * WARPS // (held.shape[1] * LENGTH * starts.dtype.element_ty.primitive_bitwidth) * 2
    )
    at = starts + gl.arange(0, LENGTH, gl.SliceLayout(0, starts.type.layout))[None, :]
    for first in gl.static_range(0, PANELS, BATCH):
        loaded: gl.tuple = ()
        for panel in gl.static_range(first, min(first + BATCH, PANELS)):
            loaded += (gl.load(at + panel * LENGTH, live, 0.0),)
        for i in gl.static_range(len(loaded)):
            values = loaded[i]
            if held.dtype == gl.float8e4nv:
                values = values.to(gl.float32)
                scale = divide(gl.maximum(gl.max(gl.abs(values), 1), 1e-10), gl.to_tensor(448.0), True)
                token_scales.index(first + i).store(scale)
                values = divide(values, scale[:, None], True)
            held.index(first + i).store(values.to(held.dtype))
    hopper.fence_async_shared()
    barrier()


@gluon.jit
def _multiply(
    total: gl.tensor,
    weights: gl.tuple,
    tokens: gl.tuple,
    first_weights: gl.tensor,
    first_scale: gl.tensor,
    first_tokens: gl.tensor,
    PANELS: gl.constexpr,
) -> gl.tensor:
    """Add one stage. `weights` and `tokens` are panels with their scales, and the indices say which to begin at."""
    LAYOUT: gl.constexpr = total.type.layout
    zeros = gl.zeros(total.shape, gl.float32, LAYOUT)
    sums: gl.tuple = ()
    for i in gl.static_range(PANELS):
        a, b = weights[0].index(first_weights + i), tokens[0].index(first_tokens + i).permute([1, 0])
        sums += (hopper.warpgroup_mma(a, b, zeros, use_acc=False, is_async=True),)
    sums = (hopper.warpgroup_mma_wait(0, sums),) if PANELS == 1 else hopper.warpgroup_mma_wait(0, sums)
    for i in gl.static_range(PANELS):
        if weights[0].dtype == gl.float8e4nv:
            by_row = weights[1].index(first_scale + i).load(gl.SliceLayout(1, LAYOUT))
            by_token = tokens[1].index(first_tokens + i).load(gl.SliceLayout(0, LAYOUT))
            total += sums[i] * by_row[:, None] * by_token[None, :]
        else:
            total += sums[i]
    return total


@gluon.jit
def store_pairs(
    out: gl.tensor,
    total: gl.tensor,
    entries: gl.tensor,
    tile: gl.tensor,
    INTERLEAVE: gl.constexpr,
    ROWS: gl.constexpr,
) -> None:
    """`out` has a row for each pair. `entries` are the group's, in the layout of `total`'s columns."""
    if INTERLEAVE is not None:
        BOTH: gl.constexpr = gl.BlockedLayout([1, 1, 2], [HALF, 1, 1], [1, WARPS, 1], [2, 0, 1])
        gate, up = gl.split(
            gl.convert_layout(total.reshape([2, HALF, total.shape[1]]).permute([1, 2, 0]), BOTH)
        )
        total = gate / (1.0 + gl.exp(-gate)) * up
    LENGTH: gl.constexpr = ROWS if INTERLEAVE is None else ROWS // 2
    entry = gl.convert_layout(entries, gl.SliceLayout(0, total.type.layout))[None, :]
    row = tile * total.shape[0] + gl.arange(0, total.shape[0], gl.SliceLayout(1, total.type.layout))[:, None]
    gl.store(out + pair_of(entry) * LENGTH + row, total, entry >= 0)


@gluon.jit(do_not_specialize=["shared_groups"])
def resident_gemm(
    out: gl.tensor,
    x: gl.tensor,
    table: gl.tensor,
    shared_groups: gl.tensor,
    routed: tma.tensor_descriptor,
    shared: tma.tensor_descriptor,
    routed_scale: gl.tensor,
    shared_scale: gl.tensor,
    ROWS: gl.constexpr,
    DEPTH: gl.constexpr,
    SCALE_ROWS: gl.constexpr,
    INTERLEAVE: gl.constexpr,
    PAIRS_A_ROW: gl.constexpr,
    COLUMNS: gl.constexpr,
    TILES: gl.constexpr,
    PANELS: gl.constexpr,
    STAGES: gl.constexpr,
    UNITS: gl.constexpr,
) -> None:
    """An expert is [ROWS, DEPTH], and `PAIRS_A_ROW` pairs share a row of `x`. `INTERLEAVE` is None for down.

    Down's table was finished before the first GEMM let it start, so down fetches weights before it waits. The first
    GEMM can do that for the shared expert only. A stage has `PANELS` panels, and a program at most `UNITS`.
    """
    LENGTH: gl.constexpr = routed.block_type.shape[1]
    ALONG: gl.constexpr = DEPTH // LENGTH
    STEPS: gl.constexpr = ALONG // PANELS
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, COLUMNS, LENGTH // 4])
    READ: gl.constexpr = gl.BlockedLayout([1, LENGTH // 16], [2, 16], [WARPS, 1], [1, 0])
    halves = gl.allocate_shared_memory(routed.dtype, [STAGES * PANELS * 2, HALF, LENGTH], routed.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(STAGES):
        mbarrier.init(full.index(slot), 1)
    hopper.fence_async_shared()
    is_shared = gl.program_id(1) < shared_groups
    job = (routed, shared, is_shared, (halves, full))
    if is_shared:
        _fill_ring(job, 0, TILES, STEPS, ROWS, INTERLEAVE)
    if INTERLEAVE is not None:
        await_inputs()

    table += gl.program_id(1) * COLUMNS
    entries = gl.load(table + gl.arange(0, COLUMNS, gl.SliceLayout(0, SUMS)))
    readers = gl.load(table + gl.arange(0, COLUMNS, gl.SliceLayout(1, READ)))[:, None]
    expert = expert_of(gl.max(entries, 0))
    if expert >= 0:
        if not is_shared:
            _fill_ring(job, expert * ROWS, TILES, STEPS, ROWS, INTERLEAVE)
        first_tile = gl.program_id(0) * TILES
        if SCALE_ROWS:
            SPREAD: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [WARPS // 2, 2], [1, 0])
            unit = gl.arange(0, UNITS, gl.SliceLayout(1, SPREAD))[:, None]
            line = gl.arange(0, 2 * HALF, gl.SliceLayout(0, SPREAD))[None, :]
            first, second = _rows_of(first_tile + unit // ALONG, line % HALF, is_shared, ROWS, INTERLEAVE)
            row = expert * ROWS + gl.where(line < HALF, first, second)
            at = scale_index(row, unit % ALONG * LENGTH, DEPTH, SCALE_ROWS)
            scales = gl.load(gl.where(is_shared, shared_scale, routed_scale) + at, unit < TILES * ALONG, 0.0)
        if INTERLEAVE is None:
            await_inputs()
        held = gl.allocate_shared_memory(routed.dtype, [ALONG, COLUMNS, LENGTH], routed.layout)
        token_scales = gl.allocate_shared_memory(gl.float32, [ALONG, COLUMNS], _PLAIN)
        hold_tokens(held, token_scales, x + pair_of(readers) // PAIRS_A_ROW * DEPTH, readers >= 0)
        row_scales = token_scales
        if SCALE_ROWS:
            ROW_MAJOR: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
            row_scales = gl.allocate_shared_memory(gl.float32, [UNITS, 2 * HALF], ROW_MAJOR, scales)
            row_scales = row_scales._reinterpret(gl.float32, [UNITS, 2 * HALF], _PLAIN)
            barrier()
        panels = halves._reinterpret(routed.dtype, [STAGES * PANELS, 2 * HALF, LENGTH], routed.layout)
        for tile in range(TILES):
            total = gl.zeros([2 * HALF, COLUMNS], gl.float32, SUMS)
            for part in range(STEPS):
                step = tile * STEPS + part
                mbarrier.wait(full.index(step % STAGES), step // STAGES % 2)
                firsts = (step % STAGES * PANELS, step * PANELS, part * PANELS)
                total = _multiply(total, (panels, row_scales), (held, token_scales), *firsts, PANELS)
                if step + STAGES < TILES * STEPS:
                    barrier()
                    _fetch(job, expert * ROWS, step + STAGES, TILES, STEPS, ROWS, INTERLEAVE)
            store_pairs(out, total, entries, first_tile + tile, INTERLEAVE, ROWS)
    elif INTERLEAVE is None:
        await_inputs()
