"""The two kernels of a step with drafts on ReplaySSM's cache. `common` says when each may read and write.

They read the state once, along all of the step's *lines*: a line for each token's key, and then one for each token's
query. The delta rule then runs on those readings alone, since an update changes a line's reading by the product of
that line with the update's key.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from radiance_kernels.gdn.common import (
    INDICES,
    SIZES,
    History,
    Rows,
    convolve,
    is_slot,
    locate,
    read_gates,
    read_rates,
    read_tokens,
    read_window,
    store_finite,
    wait_then_release,
)
from radiance_kernels.gdn.rings import (
    LEAST_LOG_DECAY,
    Ring,
    bounded,
    halves,
    place_of,
    product,
    read_keys,
    read_updates,
    summed_state,
)

_INDICES = [*INDICES, "oldest", "held"]


class Scratch(NamedTuple):
    """What `relate` leaves for `replay`."""

    mixed: tl.tensor  # [tokens, channels], after the convolution and before any norm
    older: tl.tensor  # [requests, KEYS, lines, HELD]: each line times the ring's keys
    # [requests, KEYS, HALF + 1, lines]: each key times the lines, all normed, and then the norms
    newer: tl.tensor
    gates: tl.tensor  # [requests, VALUES, HALF, 2]: each token's decay and share


@triton.jit
def _ring_of(slot: tl.tensor, count: tl.tensor, live: tl.tensor, trackers: tl.tuple, S: tl.constexpr) -> Ring:
    oldest, held, stride = trackers
    length = bounded(tl.load(held + slot * stride, live, 0), S.WINDOW)
    first = bounded(tl.load(oldest + slot * stride, live, 0), S.RING - 1)
    return Ring(slot, first, length, live & (length + count > S.WINDOW))


@triton.jit
def _stacked(parts: tl.tuple) -> tl.tensor:
    """Stacks a power-of-two number of tensors along new last axes of size two."""
    for _ in tl.static_range(4):
        if len(parts) > 1:
            pairs: tl.tuple = ()
            for i in tl.static_range(len(parts) // 2):
                pairs += (tl.join(parts[i], parts[i + len(parts) // 2]),)
            parts = pairs
    return parts[0]


@triton.jit
def _relate(
    request: tl.tensor,
    scratch: Scratch,
    step: tl.tuple,
    parameters: tl.tuple,
    history: History,
    rings: tl.tuple,
    where: tl.tuple,
    trackers: tl.tuple,
    S: tl.constexpr,
    TAPS: tl.constexpr,
    WAITS: tl.constexpr,
) -> None:
    LINES: tl.constexpr = 2 * S.HALF
    HEADS: tl.constexpr = 2 * S.KEYS + S.VALUES
    qkv, b, a = step
    slots, slot_stride, starts, accepted, slot_count, token_count = where
    key, is_key = tl.program_id(0), tl.program_id(0) < S.KEYS
    half, token = tl.arange(0, 2)[:, None], tl.arange(0, S.HALF)[None, :]
    head = tl.where(is_key, key + S.KEYS * (1 - half), 2 * key + half)
    channel = tl.minimum(head, HEADS - 1) * S.DIM + tl.arange(0, S.DIM)[None, :]
    value, is_value = head - 2 * S.KEYS, ~is_key & (head < HEADS)
    first, count, _ = locate(request, starts, None, token_count, S.TOKENS)
    _, _, last = locate(request, None, accepted, token_count, S.EARLIER)
    slot = tl.load(slots + request * slot_stride).to(tl.int64)
    live = is_slot(slot, slot_count) & (count > 0)
    if history is not None:
        window = read_window(history, parameters.taps, slot, last, channel, live, TAPS)
    ring = _ring_of(slot, count, live, trackers, S)
    older_keys = halves(read_keys(rings, ring, key, ring.held * is_key, tl.arange(0, S.DIM)[None, :], S))
    goes_on, rates = is_value & (ring.held > 0) & ~ring.flushes, read_rates(parameters, value, is_value)
    so_far = tl.load(place_of(rings.gates, ring, value, ring.held - 1, 1, S), goes_on, 0.0)
    if WAITS:
        gdc_wait()

    mixed, gated = read_tokens(qkv, first, count, channel, S.HALF), live & is_value & (token < count)
    log_decay, share = read_gates(rates, b, a, first + token, value, gated)
    if history is not None:
        mixed = convolve(window, history.age_stride, mixed, count, live & (head < HEADS))
    for t in tl.static_range(S.TOKENS):
        tl.store(scratch.mixed + (first + t) * (HEADS * S.DIM) + channel, mixed[t], t < count)
    if is_key:
        line, age = tl.arange(0, LINES), tl.arange(0, S.HELD)
        x = _stacked(mixed).reshape(2, S.DIM, S.HALF).permute(0, 2, 1).reshape(LINES, S.DIM)
        lines, own = halves(x), request * S.KEYS + key
        older = product(older_keys, [part.T for part in lines], tl.zeros([S.HELD, LINES], tl.float32))
        newer = tl.dot(x, x.T)
        squares = tl.sum(tl.where(line[:, None] == line[None, :], newer, 0.0), 0)
        unit = tl.rsqrt(squares + 1e-6) * tl.where(line < S.HALF, 1.0, S.DIM**-0.5)
        tl.store(scratch.older + (own * LINES + line[None, :]) * S.HELD + age[:, None], older)
        table = scratch.newer + (own * (S.HALF + 1) + line[:, None]) * LINES + line[None, :]
        rows = tl.where(line[:, None] < S.HALF, newer * unit[:, None], 1.0) * unit[None, :]
        tl.store(table, rows, line[:, None] <= S.HALF)
        places = (
            place_of(rings.keys, ring, key, ring.held + line[:, None], S.DIM, S)
            + tl.arange(0, S.DIM)[None, :]
        )
        tl.store(places, x.to(tl.float32) * unit[:, None], live & (line[:, None] < count))
    else:
        pair = scratch.gates + ((request * S.VALUES + value) * S.HALF + token) * 2
        tl.store(pair, tl.exp(log_decay), is_value)
        tl.store(pair + 1, share, is_value)
        sums = so_far + tl.cumsum(tl.maximum(log_decay, LEAST_LOG_DECAY, tl.PropagateNan.ALL), 1)
        tl.store(place_of(rings.gates, ring, value, ring.held + token, 1, S), sums, gated)


@triton.jit(do_not_specialize=SIZES, do_not_specialize_on_alignment=_INDICES)
def relate(
    scratch: Scratch,
    qkv: Rows,
    b: Rows,
    a: Rows,
    parameters: tl.tuple,
    history: History,
    rings: tl.tuple,
    slots: tl.tensor,
    slot_stride: tl.tensor,
    starts: tl.tensor,
    accepted: tl.tensor,
    oldest: tl.tensor,
    held: tl.tensor,
    tracker_stride: tl.tensor,
    request_count: tl.tensor,
    slot_count: tl.tensor,
    token_count: tl.tensor,
    S: tl.constexpr,
    TAPS: tl.constexpr,
    PDL: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program convolves a key head and its query head and multiplies them, or two value heads with gates."""
    if PDL and EARLY:
        gdc_launch_dependents()
    elif PDL:
        wait_then_release()
    where = slots, slot_stride, starts, accepted, slot_count, token_count
    job = scratch, (qkv, b, a), parameters, history, rings, where, (oldest, held, tracker_stride)
    if request_count is None:
        _relate(tl.program_id(2), *job, S, TAPS, PDL and EARLY)
    else:
        for request in range(tl.program_id(2), tl.load(request_count), tl.num_programs(2)):
            _relate(request, *job, S, TAPS, False)


@triton.jit
def _replay(
    request: tl.tensor,
    out: tl.tensor,
    scratch: Scratch,
    states: Rows,
    rings: tl.tuple,
    where: tl.tuple,
    trackers: tl.tuple,
    S: tl.constexpr,
    ROWS: tl.constexpr,
    WAITS: tl.constexpr,
) -> None:
    LINES: tl.constexpr = 2 * S.HALF
    WIDTH: tl.constexpr = (2 * S.KEYS + S.VALUES) * S.DIM
    slots, slot_stride, starts, slot_count, token_count = where
    value = tl.program_id(1)
    key = value // (S.VALUES // S.KEYS)
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, S.DIM)
    line = tl.arange(0, LINES)[None, :]
    token, is_query = line % S.HALF, line >= S.HALF
    first, count, _ = locate(request, starts, None, token_count, S.TOKENS)
    slot = tl.load(slots + request * slot_stride).to(tl.int64)
    live = is_slot(slot, slot_count) & (count > 0)
    ring = _ring_of(slot, count, live, trackers, S)
    start, held = states.data + slot * states.stride + value * (S.DIM * S.DIM), ring.held
    tile = start + row * S.DIM + column[None, :]
    if ring.flushes:  # no other program reads these rows
        store_finite(tile, summed_state(start, rings, ring, row, column[None, :], True, S), None)
        tl.debug_barrier()  # other threads read what this one has written
        held *= 0
    state = tl.load(tile, live, 0.0)
    updates, kept = read_updates(rings, ring, row, held, True, S)
    state, updates = halves(state), halves(updates)
    if WAITS:
        wait_then_release()

    exists, inputs, own = live & (token < count), scratch.mixed + first * WIDTH, request * S.KEYS + key
    x = tl.load(inputs + token * WIDTH + (key + S.KEYS * ~is_query) * S.DIM + column[:, None], exists, 0.0)
    wanted = tl.load(inputs + token * WIDTH + (2 * S.KEYS + value) * S.DIM + row, exists & ~is_query, 0.0)
    older = tl.load(
        scratch.older + (own * LINES + line) * S.HELD + tl.arange(0, S.HELD)[:, None], exists, 0.0
    )
    table = scratch.newer + own * ((S.HALF + 1) * LINES) + line
    gates, unit = (
        scratch.gates + (request * S.VALUES + value) * LINES,
        tl.load(table + S.HALF * LINES, exists, 0.0),
    )
    tokens: tl.tuple = ()
    for t in tl.static_range(S.TOKENS):
        tokens += (
            (
                tl.load(table + t * LINES, exists & (t < count), 0.0),
                tl.load(gates + 2 * t),
                tl.load(gates + 2 * t + 1),
            ),
        )
    read = product(state, halves(x), tl.zeros([ROWS, LINES], tl.float32)) * kept
    read = product(updates, halves(older), read) * unit
    # A line stops changing after its own token. From then on, a key's line holds that token's update.
    for t in tl.static_range(S.TOKENS):
        along, decay, share = tokens[t]
        read *= tl.where(token >= t, decay, 1.0)
        update = share * tl.sum(tl.where(line == t, wanted.to(tl.float32) - read, 0.0), 1, keep_dims=True)
        read = tl.where(line == t, update, tl.where(token >= t, read + update * along, read))
    store_finite(out + ((first + token) * S.VALUES + value) * S.DIM + row, read, is_query & (token < count))
    store_finite(
        place_of(rings.updates, ring, value, ring.held + token, S.DIM, S) + row, read, exists & ~is_query
    )


@triton.jit(do_not_specialize=SIZES, do_not_specialize_on_alignment=_INDICES)
def replay(
    out: tl.tensor,
    scratch: Scratch,
    states: Rows,
    rings: tl.tuple,
    slots: tl.tensor,
    slot_stride: tl.tensor,
    starts: tl.tensor,
    oldest: tl.tensor,
    held: tl.tensor,
    tracker_stride: tl.tensor,
    request_count: tl.tensor,
    slot_count: tl.tensor,
    token_count: tl.tensor,
    S: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """`ROWS` rows of one value head."""
    if PDL and not EARLY:
        wait_then_release()
    where = slots, slot_stride, starts, slot_count, token_count
    job = out, scratch, states, rings, where, (oldest, held, tracker_stride)
    if request_count is None:
        _replay(tl.program_id(2), *job, S, ROWS, PDL and EARLY)
    else:
        for request in range(tl.program_id(2), tl.load(request_count), tl.num_programs(2)):
            _replay(request, *job, S, ROWS, False)
