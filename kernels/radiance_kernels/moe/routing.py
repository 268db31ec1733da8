"""The choice of experts, from the router's logits.

The choice is vLLM's. The logits are rounded to 16 bits, and among equal probabilities the lower number wins.
"""

import triton
import triton.language as tl

from radiance_kernels.moe.weights import MOST_EXPERTS

_NUMBERS = tl.constexpr(MOST_EXPERTS - 1)
UNDERFLOW = tl.constexpr(-103.97)  # so far below the largest logit, a float32 probability is zero


@triton.jit
def top_k(
    logits: tl.tensor,
    padding: tl.tensor,
    token: tl.tensor,
    tokens: tl.tensor,
    expert: tl.tensor,
    rank: tl.tensor,
    R: tl.constexpr,
) -> tl.tuple:
    """For a column of tokens: the chosen experts, their weights, and each expert's place in that choice.

    Padding chooses nothing. Experts and places that were not chosen are -1. `expert` and `rank` are rows that count
    up to a power of two. The caller makes them, because Gluon needs a layout for that.
    """
    live = token < tokens
    logit = tl.load(logits + token * R.pitch + expert, live & (expert < R.experts), -float("inf")).to(
        tl.float32
    )
    if padding is not None:
        live &= tl.load(padding + token, live, 1) == 0
    largest = _from_key(tl.max(_to_key(logit), 1, keep_dims=True))
    logit = tl.where(logit - largest > UNDERFLOW, tl.where(logit == 0, 0.0, logit), -float("inf"))
    # A warp finds the largest of its integers in one instruction.
    keys = _to_key(logit) & ~_NUMBERS | (_NUMBERS - expert)
    chosen, places = 0 * (token + rank), 0 * keys - 1
    best = tl.max(keys, 1, keep_dims=True)
    for place in tl.static_range(tl.constexpr(R.top_k)):
        if place:  # As an unsigned number, `keys - best` is largest for the next smaller key.
            best += tl.max((keys - best).to(tl.uint32, bitcast=True), 1, keep_dims=True).to(
                tl.int32, bitcast=True
            )
        chosen = tl.where(rank == place, best, chosen)
        places = tl.where(keys == best, place, places)
    top = _from_key(tl.where(chosen < 0, chosen | _NUMBERS, chosen & ~_NUMBERS))
    shares = tl.where(rank < R.top_k, tl.exp(top - largest), 0.0)
    shares /= tl.sum(shares if R.renormalise else tl.exp(logit - largest), 1, keep_dims=True)
    ids = tl.where(live & (rank < R.top_k), _NUMBERS - (chosen & _NUMBERS), -1)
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
def is_held(expert: tl.tensor, R: tl.constexpr) -> tl.tensor:
    return (expert >= R.first) & (expert < R.first + R.held)


@triton.jit
def shared_weight(logits: tl.tensor, token: tl.tensor, R: tl.constexpr) -> tl.tensor:
    return tl.sigmoid(tl.load(logits + token * R.pitch + R.experts).to(tl.float32))


@triton.jit
def store_routes(
    all_ids: tl.tensor,
    all_weights: tl.tensor,
    token: tl.tensor,
    rank: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    wanted: tl.tensor,
    R: tl.constexpr,
) -> None:
    tl.store(all_ids + token * R.top_k + rank, ids, wanted & (rank < R.top_k))
    tl.store(all_weights + token * R.top_k + rank, weights, wanted & (rank < R.top_k))
