"""The two kernels of a GDN decode step.

At small batches such kernels mostly wait for memory: for a slot's number, then for the state in that slot.
These read both while the projection before them still runs. `prepare` also does, once, what every program of
`recur` would otherwise repeat: the norms of queries and keys, and the gates.

Under programmatic dependent launch, a kernel may start once the one before it has released it, and its wait
returns when that one has ended. Other kernels, Inductor's among them, read older results before they wait. They
rely on every kernel to wait before it releases, so that only the one just before them can still be running.

- `recur` always waits before it releases, because any kernel may follow it. Every program of `prepare` waits
  too, so by then all earlier kernels have ended.
- With `EARLY`, `prepare` releases first. Only `recur` follows it, which reads nothing but the states and the
  indices until its own wait. Neither kernel writes before its wait.
- Without `EARLY`, both wait before they read or release.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_INDICES = ["slots", "starts", "accepted"]
# These vary between steps. For `slots`, vLLM passes a slice of its block table or, in graphs, a buffer.
_SIZES = ["slot_stride", "slot_count", "token_count"]

# Larger magnitudes saturate.
LARGEST_HALF = tl.constexpr(65504.0)
LARGEST_MIXED = tl.constexpr(2.0**56)  # keeps the sum of a head's squares, and the state, far within float32
LARGEST_A_LOG = tl.constexpr(88.0)  # an infinite rate times a step of zero would be NaN


@triton.jit
def wait_then_release() -> None:
    gdc_wait()
    gdc_launch_dependents()


@triton.jit
def saturate(x: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    return tl.clamp(x, -LARGEST, LARGEST, tl.PropagateNan.ALL)


@triton.jit
def store_finite(pointer: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    if pointer.dtype.element_ty == tl.float16:
        x = saturate(x, LARGEST_HALF)
    tl.store(pointer, x, mask)


@triton.jit
def _is_slot(slot: tl.tensor, slot_count: tl.tensor) -> tl.tensor:
    return (slot > 0) & (slot < slot_count)


@triton.jit
def _locate(starts: tl.tensor, accepted: tl.tensor, token_count: tl.tensor, TOKENS: tl.constexpr) -> tl.tuple:
    """The request's first token, how many it has, and which of its last step's tokens it goes on from."""
    request = tl.program_id(2)
    if starts is None:
        first, count, last = request, 1, 0
    else:
        first = tl.load(starts + request)
        end = tl.minimum(tl.load(starts + request + 1), token_count)
        count = tl.where((first >= 0) & (first < end), end - first, 0)
        # A stale count beyond the row would select the next request's slot and history.
        last = tl.minimum(tl.maximum(tl.load(accepted + request), 1), TOKENS) - 1
    return first.to(tl.int64), count, last


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=_INDICES)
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
    slot_count: tl.tensor,
    token_count: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    DIM: tl.constexpr,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    PDL: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """One head of one request. Writes float32 `heads` [M, 2 * KEYS + VALUES, DIM] and `gates` [M, VALUES, 2]."""
    if PDL and EARLY:
        gdc_launch_dependents()
    elif PDL:
        wait_then_release()
    head = tl.program_id(0)
    value, is_value = head - 2 * KEYS, head >= 2 * KEYS
    channel = head * DIM + tl.arange(0, DIM)
    first, count, last = _locate(starts, accepted, token_count, TOKENS)
    slot = tl.load(slots + tl.program_id(2) * slot_stride).to(tl.int64)
    live = _is_slot(slot, slot_count) & (count > 0)
    history += slot * history_stride + channel * channel_stride
    window: tl.tuple = ()
    weights: tl.tuple = ()
    for age in tl.static_range(TAPS - 1):
        window += (tl.load(history + (last + age) * age_stride, live, 0.0),)
    for tap in tl.static_range(TAPS):
        weights += (tl.load(taps + channel * TAPS + tap).to(tl.float32),)
    rate = tl.exp(saturate(tl.load(a_log + value, is_value, 0.0).to(tl.float32), LARGEST_A_LOG))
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
        mixed = saturate(mixed, LARGEST_HALF if qkv.dtype.element_ty == tl.float16 else LARGEST_MIXED)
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


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=_INDICES)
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
    value = tl.program_id(1)
    key = value // (VALUES // KEYS)
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, DIM)[None, :]
    first, count, last = _locate(starts, accepted, token_count, TOKENS)
    slots += tl.program_id(2) * slot_stride
    source = tl.load(slots + last).to(tl.int64)
    live = _is_slot(tl.load(slots), slot_count) & _is_slot(source, slot_count) & (count > 0)
    states += (value * DIM + row) * DIM + column
    state = tl.load(states + source * state_stride, live, 0.0).to(tl.float32)
    targets: tl.tuple = ()
    for t in tl.static_range(TOKENS):
        targets += (tl.load(slots + t, live & (t < count), 0),)
    if PDL and EARLY:
        wait_then_release()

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
        store_finite(states + targets[t].to(tl.int64) * state_stride, state, _is_slot(targets[t], slot_count))
        read = tl.where(live, tl.sum(state * tokens[5 * t], 1, keep_dims=True), 0.0)
        store_finite(out + ((first + t) * VALUES + value) * DIM + row, read, t < count)
