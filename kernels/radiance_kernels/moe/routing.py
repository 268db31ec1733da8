"""The router: its logits, with the norm before it, and the choice of experts.

The choice is vLLM's. The logits are rounded to 16 bits, and among equal probabilities the lower number wins.
"""

import triton
import triton.language as tl

from radiance_kernels.common.arithmetic import round_to, widen
from radiance_kernels.common.launch import await_inputs
from radiance_kernels.moe.weights import MOST_EXPERTS

_NUMBERS = tl.constexpr(MOST_EXPERTS - 1)
UNDERFLOW = tl.constexpr(-103.97)  # so far below the largest logit, a float32 probability is zero


@triton.jit(do_not_specialize=["tokens"])
def score(
    logits: tl.tensor,
    normed: tl.tensor,
    new_residual: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    router: tl.tensor,
    shared_gate: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    PITCH: tl.constexpr,
    HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`ROWS` logits of some tokens. The shared expert's comes last. Every program repeats the norm, if there is one."""
    COUNT: tl.constexpr = (HIDDEN + CHUNK - 1) // CHUNK
    row, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, CHUNK)[None, :]
    starts, exists = router + row * HIDDEN, row < EXPERTS
    if shared_gate is not None:
        # As integers, because Triton 3.6 for AMD cannot choose between pointers into two tensors.
        starts = tl.where(exists, starts.to(tl.int64), shared_gate.to(tl.int64)).to(router.dtype)
        starts, exists = tl.multiple_of(starts, [16, 16]), row <= EXPERTS
    weights: tl.tuple = ()
    gains: tl.tuple = ()
    for i in tl.static_range(COUNT):
        at = columns + i * CHUNK
        weights += (tl.load(starts + at, exists & (at < HIDDEN), 0.0),)
        if norm_weight is not None:
            gains += (tl.load(norm_weight + at, at < HIDDEN, 0.0),)
    await_inputs(PDL)

    for token in range(tl.program_id(1), tokens, tl.num_programs(1)):
        values: tl.tuple = ()
        squares = tl.zeros([1, CHUNK], tl.float32)
        for i in tl.static_range(COUNT):
            at = columns + i * CHUNK
            value = widen(tl.load(x + token * HIDDEN + at, at < HIDDEN, 0.0), PTX)
            if norm_weight is not None:
                value += widen(tl.load(residual + token * HIDDEN + at, at < HIDDEN, 0.0), PTX)
                squares += value * value
            values += (value,)
        if norm_weight is not None:
            inverse = tl.rsqrt(tl.sum(squares) * (1.0 / HIDDEN) + tl.cast(eps, tl.float32))
        products = tl.zeros([ROWS, CHUNK], tl.float32)
        for i in tl.static_range(COUNT):
            value = values[i]
            if norm_weight is not None:
                at = columns + i * CHUNK
                writes = (at < HIDDEN) & (tl.program_id(0) == 0)
                tl.store(new_residual + token * HIDDEN + at, value, writes)
                value = round_to(value * inverse * (1.0 + widen(gains[i], PTX)), x.dtype.element_ty, PTX)
                tl.store(normed + token * HIDDEN + at, value, writes)
            products += widen(weights[i], PTX) * value
        tl.store(logits + token * PITCH + row, tl.sum(products, 1, keep_dims=True), exists)


@triton.jit
def top_k(
    logits: tl.tensor,
    padding: tl.tensor,
    token: tl.tensor,
    tokens: tl.tensor,
    expert: tl.tensor,
    rank: tl.tensor,
    EXPERTS: tl.constexpr,
    PITCH: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALISE: tl.constexpr,
) -> tl.tuple:
    """For a column of tokens: the chosen experts, their weights, and each expert's place in that choice.

    Padding chooses nothing. Experts and places that were not chosen are -1. `expert` and `rank` are rows that count
    up to a power of two. The caller makes them, because Gluon needs a layout for that.
    """
    live = token < tokens
    logit = tl.load(logits + token * PITCH + expert, live & (expert < EXPERTS), -float("inf")).to(tl.float32)
    if padding is not None:
        live &= tl.load(padding + token, live, 1) == 0
    largest = _from_key(tl.max(_to_key(logit), 1, keep_dims=True))
    logit = tl.where(logit - largest > UNDERFLOW, tl.where(logit == 0, 0.0, logit), -float("inf"))
    # A warp finds the largest of its integers in one instruction.
    keys = _to_key(logit) & ~_NUMBERS | (_NUMBERS - expert)
    chosen, places = 0 * (token + rank), 0 * keys - 1
    best = tl.max(keys, 1, keep_dims=True)
    for place in tl.static_range(TOP_K):
        if place:  # without a sign, the next smaller key is the farthest above the last
            best += tl.max((keys - best).to(tl.uint32, bitcast=True), 1, keep_dims=True).to(
                tl.int32, bitcast=True
            )
        chosen = tl.where(rank == place, best, chosen)
        places = tl.where(keys == best, place, places)
    top = _from_key(tl.where(chosen < 0, chosen | _NUMBERS, chosen & ~_NUMBERS))
    shares = tl.where(rank < TOP_K, tl.exp(top - largest), 0.0)
    shares /= tl.sum(shares if RENORMALISE else tl.exp(logit - largest), 1, keep_dims=True)
    ids = tl.where(live & (rank < TOP_K), _NUMBERS - (chosen & _NUMBERS), -1)
    return ids, tl.where(live & (shares > 0), shares, 0.0), tl.where(live, places, -1)


@triton.jit
def _to_key(x: tl.tensor) -> tl.tensor:
    """An integer that is ordered like the float."""
    bits = x.to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _from_key(key: tl.tensor) -> tl.tensor:
    return _to_key(key).to(tl.float32, bitcast=True)


@triton.jit
def shared_weight(
    logits: tl.tensor, token: tl.tensor, EXPERTS: tl.constexpr, PITCH: tl.constexpr
) -> tl.tensor:
    return tl.sigmoid(tl.load(logits + token * PITCH + EXPERTS).to(tl.float32))


@triton.jit
def store_routes(
    all_ids: tl.tensor,
    all_weights: tl.tensor,
    token: tl.tensor,
    rank: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    wanted: tl.tensor,
    TOP_K: tl.constexpr,
) -> None:
    tl.store(all_ids + token * TOP_K + rank, ids, wanted & (rank < TOP_K))
    tl.store(all_weights + token * TOP_K + rank, weights, wanted & (rank < TOP_K))
