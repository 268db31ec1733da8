"""The torch twins of the GDN steps, in float64. They round after the convolution's SiLU."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from radiance_kernels.gdn import common
from radiance_kernels.gdn.decode import Cache, Parameters, Requests, slot_count
from radiance_kernels.gdn.replay import Drafted, Replayed, Rings
from radiance_kernels.gdn.rings import LEAST_LOG_DECAY
from radiance_kernels.gdn.schedule import Batch


class _Token(NamedTuple):
    output: Tensor
    state: Tensor
    update: Tensor
    key: Tensor
    log_decay: Tensor


def _walk(
    state: Tensor, mixed: Tensor, b: Tensor, a: Tensor, parameters: Parameters, rounds_units: bool = False
) -> Iterator[_Token]:
    """The delta rule, token by token."""
    values, dim, _ = state.shape
    keys = (mixed.shape[1] // dim - values) // 2
    rate = parameters.a_log.double().clamp(max=common.LARGEST_A_LOG.value).exp()
    log_decays = (-rate * functional.softplus(a.double() + parameters.dt_bias)).clamp(
        min=LEAST_LOG_DECAY.value
    )
    for row, share, log_decay in zip(mixed.double(), b.double().sigmoid(), log_decays, strict=True):
        *pair, v = row.view(-1, dim).split([keys, keys, values])
        units = [x * (x.square().sum(1, True) + 1e-6).rsqrt() for x in pair]
        units = [x.to(mixed.dtype).double() for x in units] if rounds_units else units
        q, k = (x.repeat_interleave(values // keys, 0)[:, None, :] for x in units)
        state = state * log_decay.exp()[:, None, None]
        update = (v - (state * k).sum(2)) * share[:, None]
        state = state + update[:, :, None] * k
        yield _Token((state * q).sum(2) * dim**-0.5, state, update, units[1], log_decay)


def _convolved(window: Tensor, taps: Tensor) -> Tensor:
    """From [channels, the history and then the tokens] to [tokens, channels]."""
    mixed = functional.silu((window.double().unfold(1, taps.shape[1], 1) * taps[:, None]).sum(2))
    return _narrow(mixed.T.clamp(max=common.LARGEST_MIXED.value), window.dtype)


def _go_on(history: Tensor, last: int, inputs: Tensor, taps: Tensor) -> Tensor:
    """Convolves a decoding request's tokens, and brings its history up to date."""
    window = torch.cat([history[:, last : last + taps.shape[1] - 1], inputs.T], 1)
    history[:, : window.shape[1] - 1] = window[:, 1:]
    return _convolved(window, taps)


def _locate(
    request: int, starts: Tensor | None, accepted: Tensor | None, most: int, total: int
) -> tuple[range, int]:
    first, end = (request, request + 1) if starts is None else starts[request : request + 2].tolist()
    last = 0 if accepted is None else int(accepted[request].clamp(1, most)) - 1
    return range(first, min(end, first + most, total)) if first >= 0 else range(0), last


def _narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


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
    usable = range(1, slot_count(cache))
    for request, slots in enumerate(requests.slots.tolist()):
        tokens, last = _locate(request, requests.starts, requests.accepted, len(slots), len(out))
        out[tokens] = 0
        if not tokens or slots[0] not in usable:
            continue
        mixed = _go_on(cache.history[slots[0]], last, qkv[tokens], parameters.taps)
        if slots[last] not in usable:
            continue
        walked = _walk(cache.states[slots[last]].double(), mixed, b[tokens], a[tokens], parameters)
        for at, slot, token in zip(tokens, slots, walked, strict=False):
            out[at] = _narrow(token.output, out.dtype)
            if slot in usable:
                cache.states[slot] = _narrow(token.state, cache.states.dtype)


def gdn_replay_reference(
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
    """The cursors must lie within their rings."""
    cursors, room = requests.cursors, rings.gates.shape[2]
    most = max(cursors.tokens, cursors.earlier_tokens) if isinstance(cursors, Drafted) else 1
    for request, slot in enumerate(requests.slots[: requests.present].tolist()):
        tokens, last = _locate(request, requests.starts, requests.accepted, most, len(out))
        out[tokens] = 0
        if not tokens or slot not in range(1, len(cache.states)):
            continue
        mixed, (updates, keys, gates) = qkv[tokens], (ring[slot] for ring in rings)
        if cache.history is not None:
            mixed = _go_on(cache.history[slot], last, mixed, parameters.taps)
        oldest, held = (
            (cursors.oldest[slot], cursors.held[slot])
            if isinstance(cursors, Drafted)
            else (0, cursors.held[request])
        )
        places = [(int(oldest) + age) % room for age in range(int(held) + len(tokens))]
        state, so_far = cache.states[slot].double(), gates.new_zeros(len(gates))
        for place in places[:held]:
            gate = gates[:, place] - so_far
            so_far = gates[:, place].clone() if isinstance(cursors, Drafted) else so_far
            key = keys[:, place].double().repeat_interleave(len(gates) // len(keys), 0)
            state = state * gate.double().exp()[:, None, None] + updates[:, place, :, None] * key[:, None]
        if isinstance(cursors, Drafted) and len(places) > cursors.window:
            cache.states[slot], so_far = _narrow(state, cache.states.dtype), 0 * so_far
        walked = _walk(state, mixed, b[tokens], a[tokens], parameters)
        for at, place, token in zip(tokens, places[held:], walked, strict=True):
            out[at], so_far = _narrow(token.output, out.dtype), so_far + token.log_decay
            if isinstance(cursors, Drafted) or not cursors.flushes[request]:
                updates[:, place], keys[:, place] = _narrow(token.update, updates.dtype), token.key
                gates[:, place] = so_far
            else:
                cache.states[slot] = _narrow(token.state, cache.states.dtype)


def gdn_mixed_reference(
    out: Tensor,
    qkv: Tensor,
    b: Tensor,
    a: Tensor,
    parameters: Parameters,
    cache: Cache,
    batch: Batch,
    slots: Tensor,
    accepted: Tensor | None = None,
    checkpoint_slots: Tensor | None = None,
) -> None:
    """It takes what `Schedule.write` and `Slots.write` do.

    Like vLLM's prefill, it also rounds after the norms of queries and keys.
    """
    kept, first = parameters.taps.shape[1] - 1, 0
    for request, (length, fresh, drafted, checkpoint) in enumerate(
        zip(*(part.tolist() for part in batch), strict=True)
    ):
        own = slots[request].tolist()
        last = int(accepted[request].clamp(1, len(own))) - 1 if drafted and accepted is not None else 0
        history, state = cache.history[own[0], :, last : last + kept], cache.states[own[last]].double()
        if fresh or not own[0]:
            history, state = torch.zeros_like(history), torch.zeros_like(state)
        window = torch.cat([history, qkv[first : first + length].T], 1)
        targets = dict(enumerate(own)) if drafted else {length - 1: own[0]}
        if own[0]:
            tail = window[:, 1:] if drafted else window[:, -kept:]
            cache.history[own[0], :, : tail.shape[1]] = tail
        if checkpoint and checkpoint_slots is not None:
            targets[checkpoint - 1] = slot = int(checkpoint_slots[request])
            cache.history[slot, :, :kept] = window[:, checkpoint : checkpoint + kept]
        tokens = slice(first, first + length)
        walked = _walk(state, _convolved(window, parameters.taps), b[tokens], a[tokens], parameters, True)
        for at, token in enumerate(walked):
            out[first + at] = token.output
            if targets.get(at):
                cache.states[targets[at]] = token.state
        first += length
