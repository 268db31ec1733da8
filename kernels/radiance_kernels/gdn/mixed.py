"""A GDN step with prefills, decodes and drafts side by side, which a CUDA graph can hold. And its torch twin."""

import math
from collections.abc import Callable

import torch
import triton
from torch import Tensor
from torch.nn import functional

from radiance_kernels.common.launch import target_of
from radiance_kernels.gdn import mixed_steps
from radiance_kernels.gdn.decode import Cache, Parameters, check_step
from radiance_kernels.gdn.schedule import CHUNK_TOKENS, Batch, Slots

_TILE, _ROWS = 64, 16  # tokens of the convolution, and rows of the state, for one program
_REQUESTS_AT_ONCE = 16


def gdn_mixed(
    out: Tensor,
    qkv: Tensor,
    b: Tensor,
    a: Tensor,
    parameters: Parameters,
    cache: Cache,
    slots: Slots,
    chunked: Callable[..., object] | None = None,
) -> None:
    """As `gdn_decode`, for the requests in `slots`. Rows of `out` beyond their tokens hold no result.

    `chunked` is FlashInfer's `chunk_gated_delta_rule`, which a schedule with chunked requests needs.
    """
    schedule, tables = slots.schedule, slots.views
    check_step(out, qkv, b, a, parameters, cache, schedule.slots)
    (tokens, values, dim), (channels, taps) = out.shape, parameters.taps.shape
    if tokens > schedule.tokens or (schedule.chunked and chunked is None):
        raise ValueError(
            f"the schedule is for {schedule.tokens} tokens, and {schedule.chunked} chunked requests"
        )
    keys, target = (channels // dim - values) // 2, target_of(qkv.device)
    q, k, v = (qkv.new_empty((tokens, heads, dim)) for heads in (keys, keys, values))
    decays, betas = (qkv.new_empty((tokens, values), dtype=torch.float32) for _ in range(2))
    history = cache.history, *cache.history.stride()
    requests = [tables[name] for name in ("starts", "drafted", "accepted", "sources")]
    at_once, chunk, rows = (
        min(_REQUESTS_AT_ONCE, schedule.requests),
        math.gcd(channels, 1024),
        min(dim, _ROWS),
    )
    with torch.cuda.device(qkv.get_device()):  # Triton launches on the current device; -1 does nothing
        mixed_steps.convolve[channels // dim, triton.cdiv(tokens, _TILE)](
            *(
                q,
                k,
                v,
                decays,
                betas,
                qkv,
                qkv.stride(0),
                b,
                b.stride(0),
                a,
                a.stride(0),
                *parameters,
                *history,
            ),
            *(
                tables["owners"],
                *requests,
                tokens,
                keys,
                values,
                dim,
                taps,
                schedule.slots,
                _TILE,
                target.pdl,
            ),
            num_warps=8,
            **target.options,
        )
        mixed_steps.remember[channels // chunk, at_once](
            *(qkv, qkv.stride(0), *history, tables["counts"], *requests, tables["homes"]),
            *(tables["checkpoint_ends"], tables["checkpoint_slots"], taps, schedule.slots, chunk, target.pdl),
            **target.options,
        )
        mixed_steps.recur[dim // rows, values, at_once](
            *(out, q, k, v, decays, betas, cache.states, cache.states.stride(0), tables["counts"], *requests),
            *(tables["targets"], keys, values, dim, schedule.slots, rows, target.pdl),
            num_warps=1,
            **target.options,
        )
        if schedule.chunked and chunked is not None:
            chunked(
                *(q, k, v, decays, betas),
                output=out,
                cu_seqlens=tables["chunked_starts"],
                initial_state=cache.states,
                state_indices=tables["chunked_sources"],
                output_final_state=True,
                output_state=cache.states,
                output_state_indices=tables["chunked_homes"],
                state_checkpoints=cache.states,
                checkpoint_every_n_tokens=CHUNK_TOKENS,
                checkpoint_cu_starts=tables["first_chunks"],
                checkpoint_state_indices=tables["chunk_targets"],
                use_cp=False,
                backend="flashinfer",
            )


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
    """The torch twin of `gdn_mixed`, in float64. It takes what `Schedule.write` and `Slots.write` do.

    Like vLLM's prefill, it rounds after the convolution's SiLU, and after the norms of queries and keys.
    """

    def unit(x: Tensor) -> Tensor:
        return (x * (x.square().sum(2, True) + 1e-6).rsqrt()).to(qkv.dtype).double()

    values, dim, kept = *out.shape[1:], parameters.taps.shape[1] - 1
    keys, first = (qkv.shape[1] // dim - values) // 2, 0
    decay = (-parameters.a_log.double().exp() * functional.softplus(a.double() + parameters.dt_bias)).exp()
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
        mixed = functional.silu((window.double().unfold(1, kept + 1, 1) * parameters.taps[:, None]).sum(2))
        *pair, v = mixed.T.to(qkv.dtype).double().unflatten(1, (-1, dim)).split([keys, keys, values], 1)
        q, k = (unit(x).repeat_interleave(values // keys, 1) for x in pair)
        for at, token in enumerate(range(first, first + length)):
            state = state * decay[token, :, None, None]
            change = (v[at] - (state @ k[at, :, :, None])[..., 0]) * b[token, :, None].double().sigmoid()
            state += change[:, :, None] * k[at, :, None]
            out[token] = (state @ q[at, :, :, None])[..., 0] * dim**-0.5
            if targets.get(at):
                cache.states[targets[at]] = state
        first += length
