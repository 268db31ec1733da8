"""Both GEMMs of `Stored` experts for many tokens on Hopper, in Gluon. One program stays on each multiprocessor.

The work is a list of items, each of them one group of tokens by two tiles of its expert's rows: of gate and of up,
or two neighbours in down. One warp has TMA fill a ring of stages with weights, and two gather the tokens and the
scales beside them. Both run ahead into the next item while this one is stored. The tokens are wgmma's rows, so a
token's gate and up meet in one thread, and its 128 values of one scale in four.
"""

from dataclasses import dataclass
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from radiance_kernels.common.arithmetic import divide, sigmoid
from radiance_kernels.gemm.grouped.stack import gate_up_rows, scale_index
from radiance_kernels.gemm.grouped.table import expert_of, pair_of
from radiance_kernels.gemm.pipeline import WARPS, accumulator_layout, advance, await_inputs, barrier
from radiance_kernels.producers.quantise import group_scale

TEAM_TOKENS = gl.constexpr(64)  # a team is four warps that multiply
_GATHERERS = gl.constexpr(2)  # warps
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@dataclass(frozen=True)
class Sizes:
    rows: int  # of an expert
    depth: int
    scale_rows: int  # that share a scale, or zero
    interleave: int | None  # None for down
    pairs_a_row: int  # of the input
    tile: int  # rows
    teams: int
    stages: int
    burst: int  # this many stages are fetched together, because memory is faster in longer runs


class Job(NamedTuple):
    out: gl.tensor
    out_scale: gl.tensor
    x: gl.tensor
    x_scale: gl.tensor
    table: gl.tensor
    last: gl.tensor
    pair_weights: gl.tensor
    routed_scale: gl.tensor
    shared_scale: gl.tensor
    shared_groups: gl.tensor
    pairs: gl.tensor


class Ring(NamedTuple):
    boxes: gl.shared_memory_descriptor  # the weights as TMA writes them
    tokens: gl.shared_memory_descriptor  # one entry for each stage and team
    token_scales: gl.shared_memory_descriptor
    tile_scales: gl.shared_memory_descriptor  # one entry for each stage and tile, repeated for each token
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor


@gluon.jit
def _items(job: Job, S: gl.constexpr) -> gl.tensor:
    return (job.shared_groups + gl.load(job.last) + 1) * (S.rows // (2 * S.tile))


@gluon.jit
def _entries(job: Job, item: gl.tensor, items: gl.tensor, column: gl.tensor, S: gl.constexpr) -> gl.tensor:
    group = item // (S.rows // (2 * S.tile))
    return gl.load(job.table + group * (S.teams * TEAM_TOKENS) + column, item < items, -1)


@gluon.jit
def _place(job: Job, item: gl.tensor, S: gl.constexpr) -> gl.tuple:
    """Whether the item is the shared expert's, and the first column of the result that it writes."""
    IN_GROUP: gl.constexpr = S.rows // (2 * S.tile)
    return item // IN_GROUP < job.shared_groups, item % IN_GROUP * (S.tile * (1 + (S.interleave is None)))


@gluon.jit
def _rows(entry: gl.tensor, is_shared: gl.tensor, column: gl.tensor, S: gl.constexpr) -> gl.tuple:
    """Counted through all experts, the row of each tile that belongs to this column of the result."""
    if S.interleave is None:
        first, second = column, column + S.tile
    else:
        first, second = gate_up_rows(column, is_shared, S.rows // 2, S.interleave)
    return expert_of(entry) * S.rows + first, expert_of(entry) * S.rows + second


@gluon.jit
def _fetch_tiles(
    source: tma.tensor_descriptor, ring: Ring, slots: gl.tuple, rows: gl.tuple, column: gl.tensor
) -> None:
    BOXES: gl.constexpr = len(rows)
    for i in gl.static_range(len(slots)):
        mbarrier.expect(ring.full.index(slots[i]), 2 * BOXES * ring.boxes.shape[1] * 128)
    for tile in gl.static_range(2):
        for box in gl.static_range(BOXES):
            for i in gl.static_range(len(slots)):
                at, target = (
                    [rows[box][tile], column + i * ring.boxes.shape[2]],
                    (slots[i] * 2 + tile) * BOXES + box,
                )
                tma.async_copy_global_to_shared(
                    source, at, ring.full.index(slots[i]), ring.boxes.index(target)
                )


@gluon.jit
def _load_weights(
    job: Job, ring: Ring, routed: tma.tensor_descriptor, shared: tma.tensor_descriptor, S: gl.constexpr
) -> None:
    """Down's table was finished before the first GEMM let it start, so down does not wait."""
    if S.interleave is not None:
        await_inputs()
    items, slot, phase = _items(job, S), gl.to_tensor(0), gl.to_tensor(1)
    for item in range(gl.program_id(0), items, gl.num_programs(0)):
        entry = _entries(job, item, items, 0, S)
        is_shared, first = _place(job, item, S)
        rows: gl.tuple = ()
        for box in gl.static_range(0, gl.constexpr(S.tile), gl.constexpr(ring.boxes.shape[1])):
            rows += (_rows(entry, is_shared, first + box, S),)
        for column in range(0, S.depth, S.burst * ring.boxes.shape[2]):
            slots: gl.tuple = ()
            for _stage in gl.static_range(gl.constexpr(S.burst)):
                mbarrier.wait(ring.empty.index(slot), phase)
                slots += (slot,)
                slot, phase = advance(slot, phase, S.stages)
            if is_shared:
                _fetch_tiles(shared, ring, slots, rows, column)
            else:
                _fetch_tiles(routed, ring, slots, rows, column)


@gluon.jit
def _gather_tokens(job: Job, ring: Ring, S: gl.constexpr) -> None:
    """A row without a token gets zeros."""
    LENGTH: gl.constexpr = ring.tokens.shape[2]
    READ: gl.constexpr = gl.BlockedLayout([1, LENGTH // 8], [4, 8], [_GATHERERS, 1], [1, 0])
    line = gl.arange(0, TEAM_TOKENS, gl.SliceLayout(1, READ))[:, None]
    along = job.x + gl.arange(0, LENGTH, gl.SliceLayout(0, READ))[None, :]
    lane = gl.arange(0, TEAM_TOKENS, gl.BlockedLayout([1], [32], [_GATHERERS], [0]))
    await_inputs()
    items, slot, phase = _items(job, S), gl.to_tensor(0), gl.to_tensor(1)
    for item in range(gl.program_id(0), items, gl.num_programs(0)):
        starts: gl.tuple = ()
        scaled: gl.tuple = ()
        for team in gl.static_range(gl.constexpr(S.teams)):
            entries = _entries(job, item, items, team * TEAM_TOKENS + line, S)
            starts += (gl.where(entries < 0, -1, pair_of(entries) // S.pairs_a_row) * S.depth,)
            scaled += (_entries(job, item, items, team * TEAM_TOKENS + lane, S),)
        is_shared, first = _place(job, item, S)
        rows = _rows(_entries(job, item, items, 0, S), is_shared, first, S)
        for column in range(0, S.depth, LENGTH):
            mbarrier.wait(ring.empty.index(slot), phase)
            for team in gl.static_range(gl.constexpr(S.teams)):
                at = slot * S.teams + team
                source = along + (starts[team] + column)
                async_copy.async_copy_global_to_shared(ring.tokens.index(at), source, starts[team] >= 0)
                if S.scale_rows:
                    index = (column // LENGTH * job.pairs + pair_of(scaled[team])) // S.pairs_a_row
                    target = ring.token_scales.index(at)
                    async_copy.async_copy_global_to_shared(target, job.x_scale + index, scaled[team] >= 0)
            if S.scale_rows > 1:
                scales = gl.where(is_shared, job.shared_scale, job.routed_scale) + 0 * lane
                for tile in gl.static_range(2):
                    scale = scales + scale_index(rows[tile], column, S.depth, S.scale_rows)
                    async_copy.async_copy_global_to_shared(ring.tile_scales.index(slot * 2 + tile), scale)
            async_copy.mbarrier_arrive(ring.full.index(slot), increment_count=False)
            slot, phase = advance(slot, phase, S.stages)
    async_copy.commit_group()
    async_copy.wait_group(0)  # a thread must outlive its copies


@gluon.jit
def _add_stage(
    totals: gl.tuple, ring: Ring, slot: gl.tensor, phase: gl.tensor, S: gl.constexpr, TEAM: gl.constexpr
) -> gl.tuple:
    """The tensor cores keep few bits of an FP8 sum, so each stage starts one of its own.

    The registers do not hold two such sums. The assembly keeps LLVM from overlapping them, and the second wait ptxas.
    """
    SUMS: gl.constexpr = totals[0].type.layout
    boxes, tokens = ring.boxes, ring.tokens.index(slot * S.teams + TEAM)
    tiles = boxes._reinterpret(boxes.dtype, [2 * S.stages, S.tile, boxes.shape[2]], boxes.layout)
    added: gl.tuple = ()
    # Triton 3.6 takes no plain integer in a shape.
    zeros = gl.zeros([TEAM_TOKENS, gl.constexpr(S.tile)], gl.float32, SUMS)
    for tile in gl.static_range(2):
        if S.scale_rows or not tile:
            mbarrier.wait(ring.full.index(slot), phase)
        weights = tiles.index(slot * 2 + tile).permute([1, 0])
        if S.scale_rows:
            factor = ring.token_scales.index(slot * S.teams + TEAM).load(gl.SliceLayout(1, SUMS))
            if S.scale_rows > 1:
                factor *= ring.tile_scales.index(slot * 2 + tile).load(gl.SliceLayout(1, SUMS))
            pending = hopper.warpgroup_mma(tokens, weights, zeros, use_acc=False, is_async=True)
            terms = hopper.warpgroup_mma_wait(0, [pending]), factor[:, None], totals[tile]
            added += (
                gl.inline_asm_elementwise(
                    "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", terms, gl.float32, False, 1
                ),
            )
        else:
            added += (hopper.warpgroup_mma(tokens, weights, totals[tile], is_async=True),)
    return added if S.scale_rows else hopper.warpgroup_mma_wait(0, added)


@gluon.constexpr_function
def _storing_layout(columns: int, bits: int) -> gl.DistributedLinearLayout:
    """As wgmma's result, but a thread holds 16 bytes in a row."""
    vector, powers = 128 // bits, [1 << bit for bit in range(columns.bit_length() - 1)]
    registers = [[0, each] for each in powers if each not in (vector, 2 * vector)]
    lanes = [[0, vector], [0, 2 * vector], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout([*registers, [8, 0]], lanes, [[16, 0], [32, 0]], [], [64, columns])


@gluon.jit
def _store(out: gl.tensor, values: gl.tensor, entries: gl.tensor, WIDTH: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = _storing_layout(values.shape[1], out.dtype.element_ty.primitive_bitwidth)
    values = gl.convert_layout(values.to(out.dtype.element_ty), LAYOUT)
    entry = gl.convert_layout(entries, gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, values.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    gl.store(out + pair_of(entry) * WIDTH + column, values, entry >= 0)


@gluon.jit
def _finish(
    job: Job, totals: gl.tuple, item: gl.tensor, entries: gl.tuple, by_pair: gl.tensor, S: gl.constexpr
) -> None:
    """Scales and stores one item. `entries` holds the team's first table entry, and then all its entries."""
    first, second = totals
    is_shared, column = _place(job, item, S)
    if S.scale_rows == 1:
        columns = column + gl.arange(0, S.tile, gl.SliceLayout(0, first.type.layout))
        scales = gl.multiple_of(gl.where(is_shared, job.shared_scale, job.routed_scale), 16)
        rows = _rows(entries[0], is_shared, columns, S)
        first *= gl.load(scales + rows[0])[None, :]
        second *= gl.load(scales + rows[1])[None, :]
    if S.interleave is None:
        _store(job.out + column, first * by_pair[:, None], entries[1], S.rows)
        _store(job.out + column + S.tile, second * by_pair[:, None], entries[1], S.rows)
    else:
        values = first * sigmoid(first, True) * second
        if S.scale_rows:
            scale = group_scale(gl.max(gl.abs(values), 1), True)
            gl.store(
                job.out_scale + column // S.tile * job.pairs + pair_of(entries[1]), scale, entries[1] >= 0
            )
            values = divide(values, scale[:, None], True)
        _store(job.out + column, values, entries[1], S.rows // 2)


@gluon.jit
def _multiply(job: Job, ring: Ring, S: gl.constexpr, TEAM: gl.constexpr) -> None:
    """A team without tokens only passes the stages on. It reads its next item's entries while it works on this one."""
    SUMS: gl.constexpr = accumulator_layout(S.tile, ring.tokens.dtype.primitive_bitwidth)
    STEPS: gl.constexpr = S.depth // ring.tokens.shape[2]
    columns = (TEAM * TEAM_TOKENS, TEAM * TEAM_TOKENS + gl.arange(0, TEAM_TOKENS, gl.SliceLayout(1, SUMS)))
    await_inputs()
    items, slot, phase = _items(job, S), gl.to_tensor(0), gl.to_tensor(0)
    upcoming = [_entries(job, gl.program_id(0), items, column, S) for column in columns]
    for item in range(gl.program_id(0), items, gl.num_programs(0)):
        entries = upcoming
        upcoming = [_entries(job, item + gl.num_programs(0), items, column, S) for column in columns]
        if entries[0] < 0:
            for _step in range(STEPS):
                mbarrier.wait(ring.full.index(slot), phase)
                barrier()
                mbarrier.arrive(ring.empty.index(slot))
                slot, phase = advance(slot, phase, S.stages)
        else:
            by_pair = None
            if S.interleave is None:
                by_pair = gl.load(job.pair_weights + pair_of(entries[1]), entries[1] >= 0, 0.0)
            zeros = gl.zeros([TEAM_TOKENS, gl.constexpr(S.tile)], gl.float32, SUMS)
            totals = (zeros, zeros)
            for _step in range(STEPS):
                totals = _add_stage(totals, ring, slot, phase, S, TEAM)
                barrier()
                mbarrier.arrive(ring.empty.index(slot))
                slot, phase = advance(slot, phase, S.stages)
            _finish(job, totals, item, entries, by_pair, S)


@gluon.jit(do_not_specialize=["shared_groups", "pairs"])
def persistent_gemm(
    out: gl.tensor,
    out_scale: gl.tensor,
    x: gl.tensor,
    x_scale: gl.tensor,
    table: gl.tensor,
    last: gl.tensor,
    pair_weights: gl.tensor,
    shared_groups: gl.tensor,
    pairs: gl.tensor,
    routed: tma.tensor_descriptor,
    shared: tma.tensor_descriptor,
    routed_scale: gl.tensor,
    shared_scale: gl.tensor,
    S: gl.constexpr,
) -> None:
    """A stage is 128 bytes deep. The scales of `x` and `out` are column-major."""
    BOX: gl.constexpr = routed.block_type.shape
    ring = Ring(
        gl.allocate_shared_memory(
            routed.dtype, [S.stages * 2 * S.tile // BOX[0], BOX[0], BOX[1]], routed.layout
        ),
        gl.allocate_shared_memory(routed.dtype, [S.stages * S.teams, TEAM_TOKENS, BOX[1]], routed.layout),
        gl.allocate_shared_memory(gl.float32, [S.stages * S.teams, TEAM_TOKENS], _PLAIN),
        gl.allocate_shared_memory(gl.float32, [S.stages * 2, TEAM_TOKENS], _PLAIN),
        gl.allocate_shared_memory(gl.int64, [S.stages, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [S.stages, 1], mbarrier.MBarrierLayout()),
    )
    for slot in gl.static_range(gl.constexpr(S.stages)):
        mbarrier.init(ring.full.index(slot), 1 + 32 * _GATHERERS)
        mbarrier.init(ring.empty.index(slot), S.teams)
    hopper.fence_async_shared()
    job = Job(
        out,
        out_scale,
        x,
        x_scale,
        table,
        last,
        pair_weights,
        routed_scale,
        shared_scale,
        shared_groups,
        pairs,
    )
    if S.teams == 1:
        gl.warp_specialize(
            [
                (_multiply, (job, ring, S, 0)),
                (_gather_tokens, (job, ring, S)),
                (_load_weights, (job, ring, routed, shared, S)),
            ],
            [_GATHERERS, 1],
            [56, 56],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (job, ring, S, 0)),
                (_multiply, (job, ring, S, 1)),
                (_gather_tokens, (job, ring, S)),
                (_load_weights, (job, ring, routed, shared, S)),
            ],
            [WARPS, _GATHERERS, 1],
            [224, 56, 56],
        )
