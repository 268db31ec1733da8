"""The second kernel of a step without drafts on ReplaySSM's cache. The first is `steps.prepare`."""

import triton
import triton.language as tl

from radiance_kernels.gdn.common import INDICES, SIZES, Rows, is_slot, locate, store_finite, wait_then_release
from radiance_kernels.gdn.rings import (
    LEAST_LOG_DECAY,
    Ring,
    bounded,
    place_of,
    read_keys,
    read_updates,
    summed_state,
)

_CHUNK = tl.constexpr(32)  # columns. Eight threads then share a row, and its sum needs few exchanges.


@triton.jit
def _along(tiles: tl.tuple, direction: tl.tuple) -> tl.tensor:
    """Each row's product with the direction. Both come in chunks of columns."""
    total = tiles[0].to(tl.float32) * direction[0]
    for i in tl.static_range(1, len(tiles)):
        total += tiles[i].to(tl.float32) * direction[i]
    return tl.sum(total, 1, keep_dims=True)


@triton.jit
def _replay_one(
    request: tl.tensor,
    out: tl.tensor,
    prepared: tl.tuple,
    states: Rows,
    rings: tl.tuple,
    where: tl.tuple,
    cursors: tl.tuple,
    S: tl.constexpr,
    ROWS: tl.constexpr,
    WAITS: tl.constexpr,
) -> None:
    CHUNK: tl.constexpr = min(_CHUNK, S.DIM)
    GROUP: tl.constexpr = S.VALUES // S.KEYS
    slots, slot_stride, starts, slot_count, token_count = where
    value, key = tl.program_id(1), tl.program_id(1) // GROUP
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, CHUNK)[None, :]
    token, count, _ = locate(request, starts, None, token_count, 1)
    slot, held = (
        tl.load(slots + request * slot_stride).to(tl.int64),
        bounded(tl.load(cursors[0] + request), S.RING - 1),
    )
    live = is_slot(slot, slot_count) & (count > 0)
    ring = Ring(slot, 0 * held, held * live, live & (tl.load(cursors[1] + request) != 0))
    start = states.data + slot * states.stride + value * (S.DIM * S.DIM)
    state: tl.tuple = ()
    keys: tl.tuple = ()
    for first in tl.static_range(0, S.DIM, CHUNK):
        state += (tl.load(start + row * S.DIM + first + column, live, 0.0),)
        keys += (read_keys(rings, ring, key, ring.held, first + column, S),)
    updates, kept = read_updates(rings, ring, row, ring.held, False, S)
    if WAITS:
        wait_then_release()

    heads, pair = (
        prepared[0] + token * ((2 * S.KEYS + S.VALUES) * S.DIM),
        prepared[1] + (token * S.VALUES + value) * 2,
    )
    q: tl.tuple = ()
    k: tl.tuple = ()
    for first in tl.static_range(0, S.DIM, CHUNK):
        q += (tl.load(heads + key * S.DIM + first + column, live, 0.0),)
        k += (tl.load(heads + (S.KEYS + key) * S.DIM + first + column, live, 0.0),)
    wanted = tl.load(heads + (2 * S.KEYS + value) * S.DIM + row, live, 0.0)
    decay, share = tl.load(pair, live, 0.0), tl.load(pair + 1, live, 0.0)
    read = kept * _along(state, k) + tl.sum(updates * _along(keys, k).T, 1, keep_dims=True)
    update = share * (wanted - decay * read)
    read = kept * _along(state, q) + tl.sum(updates * _along(keys, q).T, 1, keep_dims=True)
    store_finite(
        out + (token * S.VALUES + value) * S.DIM + row, decay * read + update * _along(q, k), count > 0
    )
    if ring.flushes:  # no other program reads these rows
        for part in range(0, S.DIM, CHUNK):
            summed = summed_state(start, rings, ring, row, part + column, False, S)
            direction = tl.load(heads + (S.KEYS + key) * S.DIM + part + column)
            store_finite(start + row * S.DIM + part + column, summed * decay + update * direction, None)
    elif live:
        store_finite(place_of(rings.updates, ring, value, held, S.DIM, S) + row, update, None)
        if tl.program_id(0) == 0:
            log_decay = tl.maximum(tl.log(decay), LEAST_LOG_DECAY, tl.PropagateNan.ALL)
            tl.store(place_of(rings.gates, ring, value, held, 1, S), log_decay)
            own = place_of(rings.keys, ring, key, held, S.DIM, S) + column
            for i in tl.static_range(len(k)):
                tl.store(own + i * CHUNK, k[i], value % GROUP == 0)


@triton.jit(do_not_specialize=SIZES, do_not_specialize_on_alignment=[*INDICES, "held", "flushes"])
def replay_one(
    out: tl.tensor,
    heads: tl.tensor,
    gates: tl.tensor,
    states: Rows,
    rings: tl.tuple,
    slots: tl.tensor,
    slot_stride: tl.tensor,
    starts: tl.tensor,
    held: tl.tensor,
    flushes: tl.tensor,
    request_count: tl.tensor,
    slot_count: tl.tensor,
    token_count: tl.tensor,
    S: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """`ROWS` rows of one value head. The token goes into the ring, or with all that the ring holds into the state."""
    if PDL and not EARLY:
        wait_then_release()
    where = slots, slot_stride, starts, slot_count, token_count
    job = out, (heads, gates), states, rings, where, (held, flushes)
    if request_count is None:
        _replay_one(tl.program_id(2), *job, S, ROWS, PDL and EARLY)
    else:
        for request in range(tl.program_id(2), tl.load(request_count), tl.num_programs(2)):
            _replay_one(request, *job, S, ROWS, False)
