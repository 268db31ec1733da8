"""The two kernels of a decode step on the ordinary cache, which keeps a whole state for every token."""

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

_AT_ONCE = tl.constexpr(8)  # tokens whose inputs fit into a thread's registers


@triton.jit
def _prepare(
    request: tl.tensor,
    heads: tl.tensor,
    gates: tl.tensor,
    step: tl.tuple,
    parameters: tl.tuple,
    history: History,
    where: tl.tuple,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    DIM: tl.constexpr,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    PADDED: tl.constexpr,
    WAITS: tl.constexpr,
) -> None:
    qkv, b, a = step
    slots, slot_stride, starts, accepted, slot_count, token_count = where
    head = tl.program_id(0)
    value, is_value = head - 2 * KEYS, head >= 2 * KEYS
    token, channel = tl.arange(0, PADDED), head * DIM + tl.arange(0, DIM)
    first, count, last = locate(request, starts, accepted, token_count, TOKENS)
    slot = tl.load(slots + request * slot_stride).to(tl.int64)
    live, gated = is_slot(slot, slot_count) & (count > 0), is_value & (token < count)
    window = read_window(history, parameters.taps, slot, last, channel, live, TAPS)
    rates = read_rates(parameters, value, is_value)
    if WAITS:
        gdc_wait()

    inputs = read_tokens(qkv, first, count, channel, TOKENS)
    log_decay, share = read_gates(rates, b, a, first + token, value, gated)
    mixed = convolve(window, history.age_stride, inputs, count, live)
    for t in tl.static_range(TOKENS):
        x = mixed[t].to(tl.float32)
        unit = tl.rsqrt(tl.sum(x * x) + 1e-6) * tl.where(head < KEYS, DIM**-0.5, 1.0)
        x *= tl.where(is_value, 1.0, unit)
        tl.store(heads + (first + t) * ((2 * KEYS + VALUES) * DIM) + channel, x, t < count)
    pair = gates + ((first + token) * VALUES + value) * 2
    tl.store(pair, tl.exp(log_decay), gated)
    tl.store(pair + 1, share, gated)


@triton.jit(do_not_specialize=SIZES, do_not_specialize_on_alignment=INDICES)
def prepare(
    heads: tl.tensor,
    gates: tl.tensor,
    qkv: Rows,
    b: Rows,
    a: Rows,
    parameters: tl.tuple,
    history: History,
    slots: tl.tensor,
    slot_stride: tl.tensor,
    starts: tl.tensor,
    accepted: tl.tensor,
    request_count: tl.tensor,
    slot_count: tl.tensor,
    token_count: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    DIM: tl.constexpr,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    PADDED: tl.constexpr,
    PDL: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """One head of one request. Writes float32 `heads` [M, 2 * KEYS + VALUES, DIM] and `gates` [M, VALUES, 2]."""
    if PDL and EARLY:
        gdc_launch_dependents()
    elif PDL:
        wait_then_release()
    where = slots, slot_stride, starts, accepted, slot_count, token_count
    job = heads, gates, (qkv, b, a), parameters, history, where
    if request_count is None:
        _prepare(tl.program_id(2), *job, KEYS, VALUES, DIM, TAPS, TOKENS, PADDED, PDL and EARLY)
    else:
        for request in range(tl.program_id(2), tl.load(request_count), tl.num_programs(2)):
            _prepare(request, *job, KEYS, VALUES, DIM, TAPS, TOKENS, PADDED, False)


@triton.jit(do_not_specialize=SIZES, do_not_specialize_on_alignment=INDICES)
def recur(
    out: tl.tensor,
    heads: tl.tensor,
    gates: tl.tensor,
    states: Rows,
    slots: tl.tensor,
    slot_stride: tl.tensor,
    starts: tl.tensor,
    accepted: tl.tensor,
    slot_count: tl.tensor,
    token_count: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    PDL: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """`ROWS` rows of one value head's state, through all of a request's tokens."""
    if PDL and not EARLY:
        wait_then_release()
    value, request = tl.program_id(1), tl.program_id(2)
    key = value // (VALUES // KEYS)
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, DIM)[None, :]
    first, count, last = locate(request, starts, accepted, token_count, TOKENS)
    slots += request * slot_stride
    source = tl.load(slots + last).to(tl.int64)
    live = is_slot(tl.load(slots), slot_count) & is_slot(source, slot_count) & (count > 0)
    tile = states.data + (value * DIM + row) * DIM + column
    state = tl.load(tile + source * states.stride, live, 0.0).to(tl.float32)
    targets: tl.tuple = ()
    for t in tl.static_range(TOKENS):
        targets += (tl.load(slots + t, live & (t < count), 0),)
    if PDL and EARLY:
        wait_then_release()

    for begin in tl.static_range(0, TOKENS, _AT_ONCE):
        tokens: tl.tuple = ()  # these are read first, since the compiler moves no load above a store
        for t in tl.static_range(begin, min(begin + _AT_ONCE, TOKENS)):
            at = heads + (first + t) * ((2 * KEYS + VALUES) * DIM)
            pair = gates + ((first + t) * VALUES + value) * 2
            q = tl.load(at + key * DIM + column, t < count, 0.0)
            k = tl.load(at + (KEYS + key) * DIM + column, t < count, 0.0)
            v = tl.load(at + (2 * KEYS + value) * DIM + row, t < count, 0.0)
            tokens += ((q, k, v, tl.load(pair, t < count, 0.0), tl.load(pair + 1, t < count, 0.0)),)
        for t in tl.static_range(begin, min(begin + _AT_ONCE, TOKENS)):
            q, k, v, decay, share = tokens[t - begin]
            state *= decay
            state += (v - tl.sum(state * k, 1, keep_dims=True)) * share * k
            store_finite(
                tile + targets[t].to(tl.int64) * states.stride, state, is_slot(targets[t], slot_count)
            )
            read = tl.where(live, tl.sum(state * q, 1, keep_dims=True), 0.0)
            store_finite(out + ((first + t) * VALUES + value) * DIM + row, read, t < count)
