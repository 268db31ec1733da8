"""A decode step on the ordinary cache, and the arguments that all GDN steps share."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from radiance_kernels.common.checks import check_activation, check_partner
from radiance_kernels.common.launch import target_of
from radiance_kernels.common.registry import define_op
from radiance_kernels.gdn import steps
from radiance_kernels.gdn.common import History, Rows

MOST_TOKENS = 16  # of one request
_ROWS, _DRAFT_ROWS = 16, 8  # of the state, for one warp. Fewer lose bandwidth in large batches.

Arguments = dict[str, Any]


class Parameters(NamedTuple):
    taps: Tensor  # [channels, width], oldest token first. The channels are the query, key and value heads.
    a_log: Tensor  # [value heads]
    dt_bias: Tensor  # [value heads]


class Cache(NamedTuple):
    """Slot 0 marks padding, and is never touched. So does a number outside the cache."""

    history: Tensor  # [slots, channels, at least width - 2 + tokens of a request]: the convolution's inputs
    states: Tensor  # [slots, value heads, D, D], by value and then by key


class Requests(NamedTuple):
    """Without drafts, each request has one token, and `starts` and `accepted` are None.

    The host cannot check these values without waiting for the device, so the kernels bound them. `accepted` counts
    as at least 1 and at most the row's length. Tokens beyond that length or outside the batch are left out. A
    request gets zeros if its first slot, or the one that it goes on from, is padding.
    """

    # [requests, tokens of a request]: the slot for the state after each token. The first slot also holds the
    # convolution's history.
    slots: Tensor
    starts: Tensor | None = None  # [requests + 1]: each request's first token
    accepted: Tensor | None = None  # [requests]: how many of the last step's tokens were accepted


def gdn_decode(
    out: Tensor,
    qkv: Tensor,
    b: Tensor,
    a: Tensor,
    parameters: Parameters,
    cache: Cache,
    requests: Requests,
    *,
    early: bool = False,
) -> None:
    """Write each token's result to `out`, [M, value heads, D], and bring `cache` up to date.

    Values saturate where they would overflow float16, and NaN stays NaN. Results are finite as long as float32
    holds the convolution's sums and the states stay below 1e37.

    With `early`, `parameters`, `cache` and `requests` are read while earlier kernels may still run, so none of
    those may write them. They reach back to the nearest kernel that was launched the ordinary way, or that waits
    before it releases its dependents, as our GEMMs do. Any kernel may follow, with `early` or without.
    """
    _op(out, qkv, b, a, *parameters, *cache, *requests, early)


def slot_count(cache: Cache) -> int:
    return min(len(cache.history), len(cache.states))


def check_step(
    out: Tensor, qkv: Tensor, b: Tensor, a: Tensor, parameters: Parameters, cache: Cache, slots: int
) -> None:
    """Checks the arguments of a step whose requests have this many slots each."""
    tokens, channels = check_activation("qkv", qkv)
    if out.dim() != 3 or not out.is_contiguous():
        raise ValueError(f"out must be a contiguous [tokens, value heads, D], not {list(out.shape)}")
    _, values, dim = out.shape
    check_partner("out", out, qkv, (tokens, values * dim), heads=True)
    check_partner("b", b, qkv, (tokens, values))
    check_partner("a", a, qkv, (tokens, values))
    keys, rest = divmod(channels - values * dim, 2 * dim)
    if dim & (dim - 1) or dim < 2 or rest or keys <= 0 or values % keys:
        raise ValueError(f"{channels} channels are no whole heads beside {values} value heads of size {dim}")
    check_part("a_log", parameters.a_log, (values,))
    check_part("dt_bias", parameters.dt_bias, (values,))
    check_part("a slot of states", cache.states[0], (values, dim, dim))
    _check_device(qkv, *parameters, *cache)
    if cache.history is None:
        return
    width = parameters.taps.shape[-1]
    check_part("taps", parameters.taps, (channels, width))
    history, ages = cache.history, width - 2 + slots
    if history.dtype != qkv.dtype or history.shape[1:2] != (channels,) or history.shape[-1] < ages:
        found = f"{history.dtype} {list(history.shape)}"
        raise ValueError(f"history must be {qkv.dtype} [slots, {channels}, at least {ages}], not {found}")


def _check_requests(qkv: Tensor, requests: Requests) -> None:
    slots, starts, accepted = requests
    if slots.dim() != 2 or not 0 < slots.shape[1] <= MOST_TOKENS or not slots[:1].is_contiguous():
        raise ValueError(f"slots must be [requests, 1 to {MOST_TOKENS}], each row in one piece")
    if (starts is None) != (accepted is None) or (starts is None and slots.shape != (len(qkv), 1)):
        raise ValueError("starts and accepted are both needed, unless each token is a request")
    check_part("starts", starts, (len(slots) + 1,))
    check_part("accepted", accepted, (len(slots),))
    _check_device(qkv, *requests)


def check_part(name: str, tensor: Tensor | None, shape: tuple[int, ...]) -> None:
    if tensor is not None and (tensor.shape != shape or not tensor.is_contiguous()):
        raise ValueError(f"{name} must be a contiguous {list(shape)}, not {list(tensor.shape)}")


def _check_device(qkv: Tensor, *parts: Tensor | None) -> None:
    if any(part is not None and part.device != qkv.device for part in parts):
        raise ValueError(f"qkv is on {qkv.device}, and so must the parameters, the cache and the requests be")


def _run(out: Tensor, qkv: Tensor, b: Tensor, a: Tensor, *rest: Tensor) -> None:
    parameters, cache, requests = Parameters(*rest[:3]), Cache(*rest[3:5]), Requests(*rest[5:8])
    _check_requests(qkv, requests)
    check_step(out, qkv, b, a, parameters, cache, requests.slots.shape[1])
    (_, values, dim), (count, most) = out.shape, requests.slots.shape
    if not count:
        return
    shared = launch_arguments(out, requests.slots, requests.starts, slot_count(cache), bool(rest[8]))
    rows = min(dim, _ROWS if most == 1 else _DRAFT_ROWS)
    with torch.cuda.device(qkv.get_device()):  # Triton launches on the current device; -1 does nothing
        heads, gates = prepare(
            out, step_arguments(qkv, b, a, parameters, cache, requests.accepted), shared, most, count
        )
        sizes = {"KEYS": (heads.shape[1] - values) // 2, "VALUES": values, "DIM": dim, "TOKENS": most}
        steps.recur[dim // rows, values, count](
            out,
            heads,
            gates,
            Rows.of(cache.states),
            accepted=requests.accepted,
            ROWS=rows,
            num_warps=1,
            **sizes | shared,
        )


def launch_arguments(
    out: Tensor, slots: Tensor, starts: Tensor | None, slot_count: int, early: bool
) -> Arguments:
    """What every kernel of a decode step takes."""
    target = target_of(out.device)
    where = {"slots": slots, "slot_stride": slots.stride(0), "starts": starts, "slot_count": slot_count}
    return where | {"token_count": len(out), "PDL": target.pdl, "EARLY": early} | target.options


def step_arguments(
    qkv: Tensor, b: Tensor, a: Tensor, parameters: Parameters, cache: Cache, accepted: Tensor | None
) -> Arguments:
    """The further arguments of the kernel that runs the convolution."""
    convolves = cache.history is not None
    return {
        "qkv": Rows.of(qkv),
        "b": Rows.of(b),
        "a": Rows.of(a),
        "parameters": parameters,
        "history": History(cache.history, *cache.history.stride()) if convolves else None,
        "accepted": accepted,
        "TAPS": parameters.taps.shape[1] if convolves else 0,
    }


def prepare(
    out: Tensor, step: Arguments, shared: Arguments, most: int, at_once: int
) -> tuple[Tensor, Tensor]:
    """Launches `steps.prepare`, and returns its `heads` and `gates`."""
    tokens, values, dim = out.shape
    heads = out.new_empty((tokens, len(step["parameters"].taps) // dim, dim), dtype=torch.float32)
    gates, keys = heads.new_empty((tokens, values, 2)), (heads.shape[1] - values) // 2
    sizes = {
        "KEYS": keys,
        "VALUES": values,
        "DIM": dim,
        "TOKENS": most,
        "PADDED": triton.next_power_of_2(most),
    }
    steps.prepare[heads.shape[1], 1, at_once](
        heads, gates, num_warps=1 if most == 1 else 4, **{"request_count": None} | step | sizes | shared
    )
    return heads, gates


_op = define_op(
    "gdn_decode(Tensor(a!) out, Tensor qkv, Tensor b, Tensor a, Tensor taps, Tensor a_log, Tensor dt_bias,"
    " Tensor(b!) history, Tensor(c!) states, Tensor slots, Tensor? starts, Tensor? accepted, bool early) -> ()",
    _run,
    lambda *arguments: None,
)
