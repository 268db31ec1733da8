"""Device code for ReplaySSM's rings.

A request's state is its checkpoint, faded, plus the outer product of each update in its ring with that update's key.
Only a flush builds that sum, and writes it over the checkpoint.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from radiance_kernels.gdn.common import Rows

# A token that fades the state by more than this erases it. Sums of such logarithms would lose the small ones.
LEAST_LOG_DECAY = tl.constexpr(-100.0)


class Shape(NamedTuple):
    KEYS: tl.constexpr
    VALUES: tl.constexpr
    DIM: tl.constexpr
    TOKENS: tl.constexpr  # of one request, at most
    EARLIER: tl.constexpr  # the same for the step before
    HALF: tl.constexpr  # `TOKENS` as a power of two
    RING: tl.constexpr  # the places in a ring
    WINDOW: tl.constexpr  # how many of them may hold a committed token
    HELD: tl.constexpr  # `WINDOW` as a power of two


class Ring(NamedTuple):
    """One request's ring in this step."""

    slot: tl.tensor
    oldest: tl.tensor  # the place of its first token
    held: tl.tensor
    flushes: tl.tensor


@triton.jit
def place_of(
    part: Rows, ring: Ring, head: tl.tensor, age: tl.tensor, WIDTH: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """Where the token of this age begins in one of the three rings."""
    place = ring.oldest + age
    place = tl.where(place < S.RING, place, place - S.RING)
    return part.data + ring.slot * part.stride + (head * S.RING + place) * WIDTH


@triton.jit
def read_keys(
    rings: tl.tuple, ring: Ring, key: tl.tensor, held: tl.tensor, column: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """[HELD, columns]. Places beyond `held` may hold anything, and read as zeros."""
    age = tl.arange(0, S.HELD)[:, None]
    return tl.load(place_of(rings.keys, ring, key, age, S.DIM, S) + column, age < held, 0.0)


@triton.jit
def halves(x: tl.tensor) -> tl.tuple:
    """One or two bfloat16 tensors whose sum has the first 16 bits of `x`, which is twice what an activation has."""
    high = x.to(tl.bfloat16)
    return (
        (high,)
        if x.dtype == tl.bfloat16
        else (high, (x.to(tl.float32) - high.to(tl.float32)).to(tl.bfloat16))
    )


@triton.jit
def product(left: tl.tuple, right: tl.tuple, total: tl.tensor) -> tl.tensor:
    """Adds the product of two results of `halves` to `total`, without the term of the two low halves."""
    for i in tl.static_range(len(left)):
        for j in tl.static_range(min(len(right), 2 - i)):
            total = tl.dot(left[i], right[j], total)
    return total


@triton.jit
def bounded(x: tl.tensor, MOST: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(x, 0), MOST)


@triton.jit
def read_updates(
    rings: tl.tuple, ring: Ring, row: tl.tensor, held: tl.tensor, SUMMED: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    """The ring's updates after decay, [rows, HELD], and the factor by which the checkpoint has decayed."""
    age, value = tl.arange(0, S.HELD)[None, :], tl.program_id(1)
    gates = tl.load(place_of(rings.gates, ring, value, age, 1, S), age < held, 0.0)
    updates = tl.load(place_of(rings.updates, ring, value, age, S.DIM, S) + row, age < held, 0.0)
    if SUMMED:
        total = tl.load(place_of(rings.gates, ring, value, held - 1, 1, S), held > 0, 0.0)
    else:
        # Flat, because Triton 3.6 cannot scan a single row in this layout.
        total, gates = tl.sum(gates), tl.cumsum(gates.reshape(S.HELD), 0)[None, :]
    return updates.to(tl.float32) * tl.exp(tl.minimum(total - gates, 0.0)), tl.exp(total)


@triton.jit
def summed_state(
    start: tl.tensor,
    rings: tl.tuple,
    ring: Ring,
    row: tl.tensor,
    column: tl.tensor,
    SUMMED: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    """A tile of the state with the ring added. `start` is where the head's checkpoint begins."""
    key = tl.program_id(1) // (S.VALUES // S.KEYS)
    state, keys = tl.load(start + row * S.DIM + column), read_keys(rings, ring, key, ring.held, column, S)
    updates, kept = read_updates(rings, ring, row, ring.held, SUMMED, S)
    return product(halves(updates), halves(keys), state.to(tl.float32) * kept)
