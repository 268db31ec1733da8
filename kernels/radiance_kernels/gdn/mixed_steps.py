"""The kernels of a GDN step with any mix of requests. Their grids depend on the padded token count alone.

Each waits for the kernel before it and only then lets the next one start, so any kernel may stand on either side.
"""

import triton
import triton.language as tl

from radiance_kernels.gdn.common import (
    History,
    Rows,
    activate,
    read_gates,
    read_rates,
    store_finite,
    wait_then_release,
)


@triton.jit
def _resume_at(
    accepted: tl.tensor, drafted: tl.tensor, request: tl.tensor, live: tl.tensor, SLOTS: tl.constexpr
) -> tl.tensor:
    """The index of the last step's last accepted token. It is 0 unless the request has drafts."""
    last = 0 * request
    if SLOTS > 1:
        count = tl.where(tl.load(drafted + request, live, 0) > 0, tl.load(accepted + request, live, 1), 1)
        last = tl.minimum(tl.maximum(count, 1), SLOTS) - 1
    return last


@triton.jit(do_not_specialize=["tokens"])
def convolve(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    decays: tl.tensor,
    betas: tl.tensor,
    qkv: Rows,
    b: Rows,
    a: Rows,
    parameters: tl.tuple,
    history: History,
    owners: tl.tensor,
    starts: tl.tensor,
    drafted: tl.tensor,
    accepted: tl.tensor,
    sources: tl.tensor,
    tokens: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    DIM: tl.constexpr,
    TAPS: tl.constexpr,
    SLOTS: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One head of `TILE` tokens. Padding gets zeros, because the chunked kernel reads beyond a request's end."""
    head, token = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    column = tl.arange(0, DIM)[None, :]
    channel = head * DIM + column
    if PDL:
        wait_then_release()
    request = tl.load(owners + token, token < tokens, -1)
    live = request >= 0
    place = token - tl.load(starts + request, live, 0)
    slot = tl.load(sources + request * SLOTS, live, -1)
    ages = _resume_at(accepted, drafted, request, live, SLOTS) + place
    own = history.data + slot.to(tl.int64) * history.slot_stride + channel * history.channel_stride
    mixed = tl.zeros([TILE, DIM], tl.float32)
    for tap in tl.static_range(TAPS):
        back = TAPS - 1 - tap
        x = tl.load(
            qkv.data + (token - back).to(tl.int64) * qkv.stride + channel, live & (place >= back), 0.0
        )
        if tap < TAPS - 1:
            x = tl.load(own + (ages + tap) * history.age_stride, (slot >= 0) & (place < back), x)
        mixed += x.to(tl.float32) * tl.load(parameters.taps + channel * TAPS + tap).to(tl.float32)
    mixed = activate(mixed, v.dtype.element_ty).to(tl.float32)
    if head < 2 * KEYS:
        mixed *= tl.rsqrt(tl.sum(mixed * mixed, 1, keep_dims=True) + 1e-6)
        target = tl.multiple_of(tl.where(head < KEYS, q, k), 16)
        tl.store(target + (token * KEYS + head % KEYS) * DIM + column, mixed, token < tokens)
    else:
        value = head - 2 * KEYS
        tl.store(v + (token * VALUES + value) * DIM + column, mixed, token < tokens)
        log_decay, beta = read_gates(read_rates(parameters, value, value >= 0), b, a, token, value, live)
        tl.store(decays + token * VALUES + value, tl.exp(log_decay), token < tokens)
        tl.store(betas + token * VALUES + value, beta, token < tokens)


@triton.jit
def remember(
    qkv: Rows,
    history: History,
    counts: tl.tensor,
    starts: tl.tensor,
    drafted: tl.tensor,
    accepted: tl.tensor,
    sources: tl.tensor,
    homes: tl.tensor,
    checkpoint_ends: tl.tensor,
    checkpoint_slots: tl.tensor,
    TAPS: tl.constexpr,
    SLOTS: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Keep the convolution's last inputs of each request, and those before its checkpoint, for `CHUNK` channels."""
    KEPT: tl.constexpr = TAPS - 1
    channel = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    inputs, kept = qkv.data + channel, history.data + channel * history.channel_stride
    slot_stride, age_stride = history.slot_stride, history.age_stride
    if PDL:
        wait_then_release()
    for request in range(tl.program_id(1), tl.load(counts), tl.num_programs(1)):
        first, end = tl.load(starts + request), tl.load(starts + request + 1)
        source, home = tl.load(sources + request * SLOTS).to(tl.int64), tl.load(homes + request).to(tl.int64)
        slot, before = tl.load(checkpoint_slots + request).to(tl.int64), tl.load(checkpoint_ends + request)
        last = _resume_at(accepted, drafted, request, request >= 0, SLOTS)
        # Any of the drafts may turn out to be the last accepted one, so all of them are kept.
        length = tl.where(tl.load(drafted + request) > 0, KEPT - 1 + end - first, KEPT)
        window: tl.tuple = ()
        for age in tl.static_range(KEPT + SLOTS - 1):
            token = end - length + age
            x = tl.load(inputs + token.to(tl.int64) * qkv.stride, (token >= first) & (age < length), 0.0)
            older = kept + source * slot_stride + (last + KEPT + token - first) * age_stride
            window += (tl.load(older, (token < first) & (source >= 0), x),)
        tl.debug_barrier()  # the history is read before any thread overwrites it
        for age in tl.static_range(KEPT + SLOTS - 1):
            tl.store(kept + home * slot_stride + age * age_stride, window[age], (home >= 0) & (age < length))
        if slot >= 0:
            for age in tl.static_range(KEPT):
                x = tl.load(inputs + (before - KEPT + age).to(tl.int64) * qkv.stride)
                tl.store(kept + slot * slot_stride + age * age_stride, x)


@triton.jit
def recur(
    out: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    decays: tl.tensor,
    betas: tl.tensor,
    states: Rows,
    counts: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    drafted: tl.tensor,
    accepted: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    DIM: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`ROWS` rows of one value head's state, token by token, for the requests that are neither chunked nor replayed."""
    value = tl.program_id(1)
    key = value // (VALUES // KEYS)
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, DIM)[None, :]
    tile = states.data + (value * DIM + row) * DIM + column
    if PDL:
        wait_then_release()
    for request in range(tl.program_id(2), tl.load(counts + 1), tl.num_programs(2)):
        last = _resume_at(accepted, drafted, request, request >= 0, SLOTS)
        source = tl.load(sources + request * SLOTS + last).to(tl.int64)
        state = tl.load(tile + source * states.stride, source >= 0, 0.0).to(tl.float32)
        for token in range(tl.load(starts + request), tl.load(ends + request)):
            of_key, of_value = (token * KEYS + key) * DIM + column, token * VALUES + value
            query, direction = tl.load(q + of_key).to(tl.float32), tl.load(k + of_key).to(tl.float32)
            wanted, beta = tl.load(v + of_value * DIM + row).to(tl.float32), tl.load(betas + of_value)
            target = tl.load(targets + token).to(tl.int64)
            state *= tl.load(decays + of_value)
            state += (wanted - tl.sum(state * direction, 1, keep_dims=True)) * beta * direction
            store_finite(tile + target * states.stride, state, target >= 0)
            store_finite(
                out + of_value * DIM + row, tl.sum(state * query, 1, keep_dims=True) * DIM**-0.5, True
            )
