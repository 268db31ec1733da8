"""A decode step on ReplaySSM's cache, which keeps one state for a request and a ring of its latest tokens."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from radiance_kernels.gdn import replay_drafts, replay_plain
from radiance_kernels.gdn.common import Rows
from radiance_kernels.gdn.decode import (
    MOST_TOKENS,
    Cache,
    Parameters,
    check_part,
    check_step,
    launch_arguments,
    prepare,
    step_arguments,
)
from radiance_kernels.gdn.rings import Shape


class Rings(NamedTuple):
    """The tokens since each slot's state was last written."""

    updates: Tensor  # [slots, value heads, places, D]: what the token adds to the state, along its key
    keys: Tensor  # [slots, key heads, places, D], of unit length
    gates: Tensor  # float32 [slots, value heads, places]: the logarithm of a decay


class Plain(NamedTuple):
    """For steps without drafts. A ring fills from its first place, and a gate is its token's own."""

    flushes: Tensor  # [requests]: whether the state is written, with the new token
    held: Tensor  # [requests]: how many tokens the ring holds


class Drafted(NamedTuple):
    """For steps with drafts. A gate is the sum since the state was written, and the caller commits the accepted tokens.

    If the held and the new tokens are more than `window`, the held ones first move into the state.
    """

    oldest: Tensor  # [slots]: the place of the first token in the ring
    held: Tensor  # [slots], with the same stride
    window: int
    tokens: int  # of one request, at most
    earlier_tokens: int = 0  # the same for the step before, if that may have had more


class Replayed(NamedTuple):
    """As `Requests`, with one slot each. The kernels bound these values too."""

    slots: Tensor  # [requests]
    cursors: Plain | Drafted
    starts: Tensor | None = None  # [requests + 1]. Without it, each token is a request.
    accepted: Tensor | None = None  # [requests], for the convolution
    present: Tensor | None = None  # how many requests there are, if the host does not know


class Tile(NamedTuple):
    rows: int  # of the state, for one program
    warps: int
    registers: int | None = None


_LEAST_DEPTH = 16  # of a product on the tensor cores
_REQUESTS_AT_ONCE = 16  # where their count is on the device
TILES = {Plain: Tile(64, 2), Drafted: Tile(64, 4, 168)}  # `benchmarks/gdn.py --tune` times others


def gdn_replay(
    out: Tensor,
    qkv: Tensor,
    b: Tensor,
    a: Tensor,
    parameters: Parameters,
    cache: Cache,
    rings: Rings,
    requests: Replayed,
    *,
    early: bool = False,
) -> None:
    """As `gdn_decode`, and `rings` count as part of the cache. Without a history, `qkv` is convolved already."""
    slots, cursors, starts, accepted, count = requests
    most = cursors.tokens if isinstance(cursors, Drafted) else 1
    earlier = max(most, getattr(cursors, "earlier_tokens", 0))
    check_step(out, qkv, b, a, parameters, cache, earlier)
    shape = _shape_of(out, qkv, rings, requests, most, earlier)
    if not len(slots):
        return
    (_, values, dim), keys, half = out.shape, shape.KEYS.value, shape.HALF.value
    at_once = len(slots) if count is None else min(len(slots), _REQUESTS_AT_ONCE)
    # With `early`, a program waits only while it handles a request. With `count`, some may have none.
    shared = launch_arguments(out, slots, starts, len(cache.states), early and count is None)
    shared |= {"request_count": count}
    step, tile = step_arguments(qkv, b, a, parameters, cache, accepted), TILES[type(cursors)]
    in_rings = {"rings": Rings._make(map(Rows.of, rings)), "held": cursors.held, "S": shape, "num_stages": 1}
    rows = min(dim, tile.rows)
    tiled = {"states": Rows.of(cache.states), "ROWS": rows}
    tiled |= {"num_warps": tile.warps} | ({"maxnreg": tile.registers} if shared["PDL"] else {})
    with torch.cuda.device(qkv.get_device()):  # Triton launches on the current device; -1 does nothing
        if isinstance(cursors, Plain):
            heads, gates = prepare(out, step, shared, 1, at_once)
            replay_plain.replay_one[dim // rows, values, at_once](
                out, heads, gates, flushes=cursors.flushes, **tiled | in_rings | shared
            )
            return
        sizes = (keys, 2 * half, shape.HELD.value), (keys, half + 1, 2 * half), (values, half, 2)
        tables = (qkv.new_empty((len(slots), *size), dtype=torch.float32) for size in sizes)
        scratch = replay_drafts.Scratch(qkv.new_empty(qkv.shape), *tables)
        in_rings |= {"oldest": cursors.oldest, "tracker_stride": cursors.held.stride(0)}
        replay_drafts.relate[keys + triton.cdiv(values, 2), 1, at_once](
            scratch, num_warps=4, **step | in_rings | shared
        )
        replay_drafts.replay[dim // rows, values, at_once](out, scratch, **tiled | in_rings | shared)


def _shape_of(out: Tensor, qkv: Tensor, rings: Rings, requests: Replayed, most: int, earlier: int) -> Shape:
    (_, values, dim), cursors, count = out.shape, requests.cursors, len(requests.slots)
    keys, places = (qkv.shape[1] // dim - values) // 2, rings.gates.shape[-1]
    check_part("a slot of updates", rings.updates[0], (values, places, dim))
    check_part("a slot of keys", rings.keys[0], (keys, places, dim))
    check_part("a slot of gates", rings.gates[0], (values, places))
    check_part("starts", requests.starts, (count + 1,))
    check_part("accepted", requests.accepted, (count,))
    if requests.starts is None and (most > 1 or count != len(out)):
        raise ValueError("starts is needed, unless each token is a request")
    window = places
    if isinstance(cursors, Drafted):
        window = cursors.window
        if not 0 < most <= min(MOST_TOKENS, window, places - window):
            raise ValueError(f"{most} tokens do not fit a ring of {places} places with a window of {window}")
        if cursors.oldest.stride() != cursors.held.stride():
            raise ValueError("oldest and held must have the same stride")
    else:
        check_part("flushes", cursors.flushes[:count], (count,))
        check_part("held", cursors.held[:count], (count,))
    half, held = triton.next_power_of_2(max(most, 4)), triton.next_power_of_2(max(window, _LEAST_DEPTH))
    sizes = keys, values, dim, most, earlier, half, places, window, held
    return Shape(*map(tl.constexpr, sizes))
