"""The grouped GEMM on Hopper for formats that decode their weights in registers, in Gluon.

A program multiplies one group's tokens by some tiles of 64 rows. TMA fills a ring of stages with weights, while
the threads gather the same columns of the tokens beside them. Each stage goes through the dense GEMM's decoder.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from radiance_kernels.gemm.grouped.resident import store_pairs
from radiance_kernels.gemm.grouped.stack import RUN
from radiance_kernels.gemm.grouped.table import expert_of, pair_of
from radiance_kernels.gemm.pipeline import WARPS, accumulator_layout, await_inputs, barrier, stages_for

TILE = gl.constexpr(2 * RUN)


@gluon.jit
def _fetch_weights(
    sources: gl.tuple, ring: gl.tuple, first_tile: gl.tensor, step: gl.tensor, BYTES: gl.constexpr
) -> None:
    """`first_tile` counts through all experts. The codes have a third axis."""
    planes, full = ring
    slot = step % full.shape[0]
    arrival = full.index(slot)
    mbarrier.expect(arrival, BYTES)
    for i in gl.static_range(len(sources)):
        stage, row, column = planes[i].index(slot), first_tile * WARPS, step * planes[i].shape[2]
        if i == 0:
            tma.async_copy_global_to_shared(sources[i], [row, column, 0], arrival, stage)
        else:
            tma.async_copy_global_to_shared(sources[i], [row, column], arrival, stage)


@gluon.jit
def _by_tile(plane: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """One copy brings a stage of all tiles, and the decoder reads one tile's."""
    COUNT: gl.constexpr = plane.shape[0] * plane.shape[1] // WARPS
    if len(plane.shape) == 4:
        tiles = plane._reinterpret(plane.dtype, [COUNT, WARPS, plane.shape[2], plane.shape[3]], plane.layout)
    else:
        tiles = plane._reinterpret(plane.dtype, [COUNT, WARPS, plane.shape[2]], plane.layout)
    return tiles


@gluon.jit
def _await_tokens(LATER: gl.constexpr) -> None:
    """Wait until wgmma can read all copies but the last `LATER`."""
    async_copy.wait_group(LATER)
    hopper.fence_async_shared()
    barrier()


@gluon.jit
def _fetch_tokens(
    held: gl.shared_memory_descriptor, starts: gl.tensor, live: gl.tensor, step: gl.tensor
) -> None:
    """A column without a token gets zeros."""
    LENGTH: gl.constexpr = held.shape[2]
    at = starts + step * LENGTH + gl.arange(0, LENGTH, gl.SliceLayout(0, starts.type.layout))[None, :]
    async_copy.async_copy_global_to_shared(held.index(step % held.shape[0]), at, live)


@gluon.jit
def decoding_gemm(
    out: gl.tensor,
    x: gl.tensor,
    table: gl.tensor,
    pair_weights: gl.tensor,
    codes: tma.tensor_descriptor,
    scales: tma.tensor_descriptor,
    zeros: tma.tensor_descriptor,
    row_scale: gl.tensor,
    STEP: gl.constexpr,
    ROWS: gl.constexpr,
    DEPTH: gl.constexpr,
    INTERLEAVE: gl.constexpr,
    PAIRS_A_ROW: gl.constexpr,
    COLUMNS: gl.constexpr,
    TILES: gl.constexpr,
    LENGTH: gl.constexpr,
    STAGES: gl.constexpr,
    BYTES: gl.constexpr,
) -> None:
    """`INTERLEAVE` is None for down. A stage has `BYTES` bytes of weights.

    Down's table was finished before the first GEMM let it start, so down fetches weights before it waits.
    """
    SUMS: gl.constexpr = accumulator_layout(COLUMNS, 16)
    READ: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [WARPS, 1], [1, 0])
    ALONG_ROWS: gl.constexpr = gl.BlockedLayout([8, 1], [8, 4], [1, WARPS], [0, 1])
    sources: gl.tuple = (codes, scales)
    if zeros is not None:
        sources += (zeros,)
    planes = [stages_for(source, STAGES) for source in sources]
    tiled = [_by_tile(plane) for plane in planes]
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(STAGES):
        mbarrier.init(full.index(slot), 1)
    hopper.fence_async_shared()
    if INTERLEAVE is not None:
        await_inputs()

    table += gl.program_id(1) * COLUMNS
    entries = gl.load(table + gl.arange(0, COLUMNS, gl.SliceLayout(0, SUMS)))
    readers = gl.load(table + gl.arange(0, COLUMNS, gl.SliceLayout(1, READ)))[:, None]
    expert = expert_of(gl.max(entries, 0))
    if expert >= 0:
        first_tile = expert * (ROWS // TILE) + gl.program_id(0) * TILES
        for early in range(STAGES):
            _fetch_weights(sources, (planes, full), first_tile, early, BYTES)
        totals: gl.tuple = ()
        by_row: gl.tuple = ()
        for tile in gl.static_range(TILES):
            totals += (gl.zeros([TILE, COLUMNS], gl.float32, SUMS),)
            if row_scale is not None:
                rows = (first_tile + tile) * TILE + gl.arange(0, TILE, gl.SliceLayout(1, SUMS))
                by_row += (gl.load(row_scale + rows),)
        if INTERLEAVE is None:
            await_inputs()
        held = gl.allocate_shared_memory(
            x.dtype.element_ty, [STAGES, COLUMNS, LENGTH], gl.NVMMASharedLayout(128, 16, 2)
        )
        starts = x + pair_of(gl.maximum(readers, 0)) // PAIRS_A_ROW * DEPTH
        for early in range(STAGES):
            _fetch_tokens(held, starts, readers >= 0, early)
            async_copy.commit_group()
        _await_tokens(STAGES - 1)
        for step in range(DEPTH // LENGTH):
            at = step % STAGES
            mbarrier.wait(full.index(at), step // STAGES % 2)
            added: gl.tuple = ()
            for tile in gl.static_range(TILES):
                stage = [each.index(at * TILES + tile) for each in tiled]
                added += (STEP(stage, held.index(at), totals[tile], None, step),)
            totals = added
            _await_tokens(max(STAGES - 2, 0))  # its barrier also frees this step's stage
            # With one step the second test is constant, and Triton 3.6 fails on the dead branch.
            if DEPTH > LENGTH and step + STAGES < DEPTH // LENGTH:
                _fetch_weights(sources, (planes, full), first_tile, step + STAGES, BYTES)
                _fetch_tokens(held, starts, readers >= 0, step + STAGES)
            async_copy.commit_group()  # even an empty one, so that the wait can count them
        if pair_weights is not None:
            by_pair = gl.load(pair_weights + pair_of(entries), entries >= 0, 0.0)
        for tile in gl.static_range(TILES):
            total = totals[tile] if row_scale is None else totals[tile] * by_row[tile][:, None]
            if pair_weights is not None:
                total *= by_pair[None, :]
            if INTERLEAVE is None and COLUMNS >= 16:
                total = gl.convert_layout(total.to(out.dtype.element_ty), ALONG_ROWS)
            store_pairs(out, total, entries, gl.program_id(0) * TILES + tile, INTERLEAVE, ROWS)
    elif INTERLEAVE is None:
        await_inputs()
