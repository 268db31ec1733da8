"""A GDN step with prefills, decodes and drafts side by side, which a CUDA graph can hold."""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from radiance_kernels.common.launch import target_of
from radiance_kernels.common.support import interpreting
from radiance_kernels.gdn import mixed_steps
from radiance_kernels.gdn.common import History, Rows
from radiance_kernels.gdn.decode import Cache, Parameters, check_step
from radiance_kernels.gdn.replay import Drafted, Plain, Replayed, Rings, gdn_replay
from radiance_kernels.gdn.schedule import CHUNK_TOKENS, Slots

_TILE, _WARPS = 16, 4  # tokens and warps of a program of the convolution
_ROWS = 16  # of the state, for one program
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
    replay: tuple[Rings, Plain | Drafted] | None = None,
) -> None:
    """As `gdn_decode`, for the requests in `slots`. Rows of `out` beyond their tokens hold no result.

    `chunked` is FlashInfer's `chunk_gated_delta_rule`, which a schedule that `chunks` needs. A schedule
    that `replays` needs `replay`. It is for the requests in the table `replayed`. All others must have an empty ring.
    """
    schedule, tables = slots.schedule, slots.views
    check_step(out, qkv, b, a, parameters, cache, schedule.slots)
    (tokens, values, dim), (channels, taps) = out.shape, parameters.taps.shape
    if tokens > schedule.tokens or (schedule.chunks and chunked is None):
        raise ValueError(
            f"the schedule is for {schedule.tokens} tokens{', and a chunked kernel' * schedule.chunks}"
        )
    if schedule.replays != (replay is not None):
        raise ValueError("replay is needed for a schedule that replays, and for no other")
    keys, target = (channels // dim - values) // 2, target_of(qkv.device)
    q, k, v = (qkv.new_empty((tokens, heads, dim)) for heads in (keys, keys, values))
    decays, betas = (qkv.new_empty((tokens, values), dtype=torch.float32) for _ in range(2))
    history, states = History(cache.history, *cache.history.stride()), Rows.of(cache.states)
    inputs = {"qkv": Rows.of(qkv), "history": history, "TAPS": taps}
    heads = {
        "q": q,
        "k": k,
        "v": v,
        "decays": decays,
        "betas": betas,
        "KEYS": keys,
        "VALUES": values,
        "DIM": dim,
    }
    shared: dict[str, Any] = {"SLOTS": schedule.slots, "PDL": target.pdl, **target.options}
    shared |= _pick(tables, "starts", "drafted", "accepted", "sources")
    at_once, rows = min(_REQUESTS_AT_ONCE, schedule.requests), min(dim, _ROWS)
    chunk, tile = math.gcd(channels, 1024), 64 if interpreting() else _TILE  # its time goes by programs
    with torch.cuda.device(qkv.get_device()):  # Triton launches on the current device; -1 does nothing
        mixed_steps.convolve[channels // dim, triton.cdiv(tokens, tile)](
            b=Rows.of(b),
            a=Rows.of(a),
            parameters=parameters,
            owners=tables["owners"],
            tokens=tokens,
            TILE=tile,
            num_warps=_WARPS,
            **inputs | heads | shared,
        )
        kept = _pick(tables, "counts", "homes", "checkpoint_ends", "checkpoint_slots")
        mixed_steps.remember[channels // chunk, at_once](CHUNK=chunk, **inputs | kept | shared)
        if replay is not None:  # first, because it writes zeros for the other requests among its own
            (rings, cursors), count = replay, min(schedule.requests, tokens)
            accepted = tables["accepted"][:count] if isinstance(cursors, Drafted) else None
            requests = Replayed(
                tables["replayed"][:count],
                cursors,
                tables["starts"][: count + 1],
                accepted,
                tables["counts"][2:],
            )
            gdn_replay(out, qkv, b, a, parameters, cache, rings, requests)
        walked = _pick(tables, "counts", "ends", "targets")
        mixed_steps.recur[dim // rows, values, at_once](
            out=out, states=states, ROWS=rows, num_warps=1, **heads | walked | shared
        )
        if (most := schedule.most_chunked(tokens)) and chunked is not None:
            chunked(
                *(q, k, v, decays, betas),
                output=out,
                cu_seqlens=tables["chunked_starts"][: most + 1],
                initial_state=cache.states,
                state_indices=tables["chunked_sources"][:most],
                output_final_state=True,
                output_state=cache.states,
                output_state_indices=tables["chunked_homes"][:most],
                state_checkpoints=cache.states,
                checkpoint_every_n_tokens=CHUNK_TOKENS,
                checkpoint_cu_starts=tables["first_chunks"][: most + 1],
                checkpoint_state_indices=tables["chunk_targets"],
                use_cp=False,
                backend="flashinfer",
            )


def _pick(tables: dict[str, Tensor], *names: str) -> dict[str, Any]:
    return {name: tables[name] for name in names}
