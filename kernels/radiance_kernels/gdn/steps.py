"""The two kernels of a GDN decode step.

At small batches such kernels mostly wait for memory: for a slot's number, then for the state in that slot.
These read both while the projection before them still runs. `prepare` also does, once, what every program of
`recur` would otherwise repeat: the norms of queries and keys, and the gates.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_INDICES = ["slots", "starts", "accepted"]
_STRIDES = ["slot_stride"]  # vLLM passes a slice of its block table in eager steps, and a buffer in graphs


@triton.jit
def _begin(PDL: tl.constexpr, EARLY: tl.constexpr) -> None:
    if PDL:
        gdc_launch_dependents()
        if not EARLY:
            gdc_wait()


@triton.jit
def _locate(starts: tl.tensor, accepted: tl.tensor) -> tl.tuple:
    """The request's first token, how many it has, and which of its last step's tokens it goes on from."""
    request = tl.program_id(2)
    if starts is None:
        first, count, last = request, 1, 0
    else:
        first = tl.load(starts + request)
        count, last = tl.load(starts + request + 1) - first, tl.maximum(tl.load(accepted + request) - 1, 0)
    return first.to(tl.int64), count, last


@triton.jit(do_not_specialize=_STRIDES, do_not_specialize_on_alignment=_INDICES)
def prepare(
    heads: tl.tensor,
    gates: tl.tensor,
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    b: tl.tensor,
    b_stride: tl.tensor,
    a: tl.tensor,
    a_stride: tl.tensor,
    taps: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    history: tl.tensor,
    history_stride: tl.tensor,
    channel_stride: tl.tensor,
    age_stride: tl.tensor,
    slots: tl.tensor,
    slot_stride: tl.tensor,
    starts: tl.tensor,
    accepted: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    DIM: tl.constexpr,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    PDL: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """One head of one request. Writes float32 `heads` [M, 2 * KEYS + VALUES, DIM] and `gates` [M, VALUES, 2]."""
    _begin(PDL, EARLY)
    head = tl.program_id(0)
    value, is_value = head - 2 * KEYS, head >= 2 * KEYS
    channel = head * DIM + tl.arange(0, DIM)
    first, count, last = _locate(starts, accepted)
    slot = tl.load(slots + tl.program_id(2) * slot_stride).to(tl.int64)
    live = (slot > 0) & (count > 0)
    history += slot * history_stride + channel * channel_stride
    window: tl.tuple = ()
    weights: tl.tuple = ()
    for age in tl.static_range(TAPS - 1):
        window += (tl.load(history + (last + age) * age_stride, live, 0.0),)
    for tap in tl.static_range(TAPS):
        weights += (tl.load(taps + channel * TAPS + tap).to(tl.float32),)
    rate = tl.exp(tl.load(a_log + value, is_value, 0.0).to(tl.float32))
    offset = tl.load(dt_bias + value, is_value, 0.0).to(tl.float32)
    if PDL and EARLY:
        gdc_wait()

    raw: tl.tuple = ()
    for t in tl.static_range(TOKENS):
        window += (tl.load(qkv + (first + t) * qkv_stride + channel, t < count, 0.0),)
        gated = is_value & (t < count)
        raw += (tl.load(a + (first + t) * a_stride + value, gated, 0.0).to(tl.float32),)
        raw += (tl.load(b + (first + t) * b_stride + value, gated, 0.0).to(tl.float32),)
    tl.debug_barrier()  # the history is read before any thread overwrites it
    for t in tl.static_range(TOKENS):
        mixed = tl.zeros([DIM], tl.float32)
        for tap in tl.static_range(TAPS):
            mixed += window[t + tap].to(tl.float32) * weights[tap]
        mixed = (mixed * tl.sigmoid(mixed)).to(qkv.dtype.element_ty).to(tl.float32)
        unit = tl.rsqrt(tl.sum(mixed * mixed) + 1e-6) * tl.where(head < KEYS, DIM**-0.5, 1.0)
        mixed *= tl.where(is_value, 1.0, unit)
        tl.store(heads + (first + t) * ((2 * KEYS + VALUES) * DIM) + channel, mixed, t < count)
        step = raw[2 * t] + offset
        step = tl.where(step > 20.0, step, tl.log(1.0 + tl.exp(step)))
        pair, gated = gates + ((first + t) * VALUES + value) * 2, is_value & (t < count)
        tl.store(pair, tl.exp(-rate * step), gated)
        tl.store(pair + 1, tl.sigmoid(raw[2 * t + 1]), gated)
    for age in tl.static_range(TAPS - 2 + TOKENS):
        tl.store(history + age * age_stride, window[age + 1], live & (age < TAPS - 2 + count))


@triton.jit(do_not_specialize=_STRIDES, do_not_specialize_on_alignment=_INDICES)
def recur(
    out: tl.tensor,
    heads: tl.tensor,
    gates: tl.tensor,
    states: tl.tensor,
    state_stride: tl.tensor,
    slots: tl.tensor,
    slot_stride: tl.tensor,
    starts: tl.tensor,
    accepted: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    PDL: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """`ROWS` rows of one value head's state, through all of a request's tokens."""
    _begin(PDL, EARLY)
    value = tl.program_id(1)
    key = value // (VALUES // KEYS)
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, DIM)[None, :]
    first, count, last = _locate(starts, accepted)
    slots += tl.program_id(2) * slot_stride
    source = tl.load(slots + last).to(tl.int64)
    live = (source > 0) & (count > 0)
    states += (value * DIM + row) * DIM + column
    state = tl.load(states + source * state_stride, live, 0.0).to(tl.float32)
    targets: tl.tuple = ()
    for t in tl.static_range(TOKENS):
        targets += (tl.load(slots + t, live & (t < count), 0),)
    if PDL and EARLY:
        gdc_wait()

    tokens: tl.tuple = ()  # all are read first, since the compiler moves no load above a store
    for t in tl.static_range(TOKENS):
        at, pair = (
            heads + (first + t) * ((2 * KEYS + VALUES) * DIM),
            gates + ((first + t) * VALUES + value) * 2,
        )
        tokens += (
            tl.load(at + key * DIM + column, t < count, 0.0),
            tl.load(at + (KEYS + key) * DIM + column, t < count, 0.0),
            tl.load(at + (2 * KEYS + value) * DIM + row, t < count, 0.0),
            tl.load(pair, t < count, 0.0),
            tl.load(pair + 1, t < count, 0.0),
        )
    for t in tl.static_range(TOKENS):
        k = tokens[5 * t + 1]
        state *= tokens[5 * t + 3]
        state += (tokens[5 * t + 2] - tl.sum(state * k, 1, keep_dims=True)) * tokens[5 * t + 4] * k
        tl.store(states + targets[t].to(tl.int64) * state_stride, state, targets[t] > 0)
        read = tl.where(live, tl.sum(state * tokens[5 * t], 1, keep_dims=True), 0.0)
        tl.store(out + ((first + t) * VALUES + value) * DIM + row, read, t < count)
