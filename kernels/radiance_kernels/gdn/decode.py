"""The op, its arguments and its torch twin."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from radiance_kernels.common.checks import check_activation, check_partner
from radiance_kernels.common.launch import target_of
from radiance_kernels.common.registry import define_op
from radiance_kernels.gdn import steps

MOST_TOKENS = 8  # of one request
_ROWS, _DRAFT_ROWS = 16, 8  # of the state, for one warp. Fewer lose bandwidth in large batches.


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

    slots: (
        Tensor  # [requests, tokens of a request]: where the state goes after each. The first has the history.
    )
    starts: Tensor | None = None  # [requests + 1]: each request's first token
    accepted: Tensor | None = None  # [requests]: how many of the last step's tokens stand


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


def gdn_decode_reference(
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
    """The torch twin of `gdn_decode`, in float64. It rounds after the convolution's SiLU."""
    values, dim, width = *out.shape[1:], parameters.taps.shape[1]
    keys = (qkv.shape[1] // dim - values) // 2
    rate = parameters.a_log.double().clamp(max=steps.LARGEST_A_LOG.value).exp()
    decay = (-rate * functional.softplus(a.double() + parameters.dt_bias)).exp()
    usable = range(1, _slot_count(cache))
    for request, slots in enumerate(requests.slots.tolist()):
        tokens, last = range(request, request + 1), 0
        if requests.starts is not None and requests.accepted is not None:
            first, end = requests.starts[request : request + 2].tolist()
            tokens = range(first, min(end, first + len(slots), len(out))) if first >= 0 else range(0)
            last = int(requests.accepted[request].clamp(1, len(slots))) - 1
        out[tokens] = 0
        if not tokens or slots[0] not in usable:
            continue
        window = torch.cat([cache.history[slots[0], :, last : last + width - 1], qkv[tokens].T], 1)
        cache.history[slots[0], :, : window.shape[1] - 1] = window[:, 1:]
        if slots[last] not in usable:
            continue
        state = cache.states[slots[last]].double()
        for at, token in enumerate(tokens):
            mixed = functional.silu((window[:, at : at + width].double() * parameters.taps).sum(1))
            mixed = _narrow(mixed.clamp(max=steps.LARGEST_MIXED.value), qkv.dtype)
            *pair, v = mixed.double().view(-1, dim).split([keys, keys, values])
            units = (x * (x.square().sum(1, True) + 1e-6).rsqrt() for x in pair)
            q, k = (x.repeat_interleave(values // keys, 0)[:, None, :] for x in units)
            state = state * decay[token, :, None, None]
            state += ((v - (state * k).sum(2)) * b[token, :, None].double().sigmoid())[:, :, None] * k
            out[token] = _narrow((state * q).sum(2) * dim**-0.5, out.dtype)
            if slots[at] in usable:
                cache.states[slots[at]] = _narrow(state, cache.states.dtype)


def _narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


def _slot_count(cache: Cache) -> int:
    return min(len(cache.history), len(cache.states))


def check_step(
    out: Tensor, qkv: Tensor, b: Tensor, a: Tensor, parameters: Parameters, cache: Cache, slots: int
) -> None:
    """For requests with so many slots each."""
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
    width = parameters.taps.shape[-1]
    _check_part("taps", parameters.taps, (channels, width))
    _check_part("a_log", parameters.a_log, (values,))
    _check_part("dt_bias", parameters.dt_bias, (values,))
    _check_part("a slot of states", cache.states[0], (values, dim, dim))
    history, ages = cache.history, width - 2 + slots
    if history.dtype != qkv.dtype or history.shape[1:2] != (channels,) or history.shape[-1] < ages:
        found = f"{history.dtype} {list(history.shape)}"
        raise ValueError(f"history must be {qkv.dtype} [slots, {channels}, at least {ages}], not {found}")
    _check_device(qkv, *parameters, *cache)


def _check_requests(qkv: Tensor, requests: Requests) -> None:
    slots, starts, accepted = requests
    if slots.dim() != 2 or not 0 < slots.shape[1] <= MOST_TOKENS or not slots[:1].is_contiguous():
        raise ValueError(f"slots must be [requests, 1 to {MOST_TOKENS}], each row in one piece")
    if (starts is None) != (accepted is None) or (starts is None and slots.shape != (len(qkv), 1)):
        raise ValueError("starts and accepted are both needed, unless each token is a request")
    _check_part("starts", starts, (len(slots) + 1,))
    _check_part("accepted", accepted, (len(slots),))
    _check_device(qkv, *requests)


def _check_part(name: str, tensor: Tensor | None, shape: tuple[int, ...]) -> None:
    if tensor is not None and (tensor.shape != shape or not tensor.is_contiguous()):
        raise ValueError(f"{name} must be a contiguous {list(shape)}, not {list(tensor.shape)}")


def _check_device(qkv: Tensor, *parts: Tensor | None) -> None:
    if any(part is not None and part.device != qkv.device for part in parts):
        raise ValueError(f"qkv is on {qkv.device}, and so must the parameters, the cache and the requests be")


def _run(out: Tensor, qkv: Tensor, b: Tensor, a: Tensor, *rest: Tensor) -> None:
    parameters, cache, requests = Parameters(*rest[:3]), Cache(*rest[3:5]), Requests(*rest[5:8])
    _check_requests(qkv, requests)
    check_step(out, qkv, b, a, parameters, cache, requests.slots.shape[1])
    target = target_of(qkv.device)
    (tokens, values, dim), (count, most) = out.shape, requests.slots.shape
    if not count:
        return
    heads = qkv.new_empty((tokens, qkv.shape[1] // dim, dim), dtype=torch.float32)
    gates = heads.new_empty((tokens, values, 2))
    where = requests.slots, requests.slots.stride(0), requests.starts, requests.accepted
    sizes = _slot_count(cache), tokens, (heads.shape[1] - values) // 2, values, dim
    rows = min(dim, _ROWS if most == 1 else _DRAFT_ROWS)
    with torch.cuda.device(qkv.get_device()):  # Triton launches on the current device; -1 does nothing
        steps.prepare[heads.shape[1], 1, count](
            *(heads, gates, qkv, qkv.stride(0), b, b.stride(0), a, a.stride(0), *parameters),
            *(cache.history, *cache.history.stride(), *where),
            *(*sizes, parameters.taps.shape[1], most, target.pdl, rest[8]),
            num_warps=1 if most == 1 else 4,
            **target.options,
        )
        steps.recur[dim // rows, values, count](
            *(out, heads, gates, cache.states, cache.states.stride(0), *where),
            *(*sizes, rows, most, target.pdl, rest[8]),
            num_warps=1,
            **target.options,
        )


_op = define_op(
    "gdn_decode(Tensor(a!) out, Tensor qkv, Tensor b, Tensor a, Tensor taps, Tensor a_log, Tensor dt_bias,"
    " Tensor(b!) history, Tensor(c!) states, Tensor slots, Tensor? starts, Tensor? accepted, bool early) -> ()",
    _run,
    lambda *arguments: None,
)
