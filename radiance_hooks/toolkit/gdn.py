"""One of vLLM's gated delta net (GDN) layers, as our GDN kernels take it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from radiance_hooks import LoadContext
from radiance_hooks.binding import compat, names
from radiance_hooks.toolkit import obstacles
from radiance_kernels.gdn import MOST_TOKENS, Cache, Drafted, Parameters, Plain, Rings


def why_no_kernels(hook: str, gdn: Any, context: LoadContext) -> str | None:
    if gdn.use_replayssm and (reason := compat.why_not_since_036(hook, "replayssm")):
        return reason
    if reason := obstacles.first(context, obstacles.batch_invariance, obstacles.offloading):
        return reason
    if compat.verified_drafts(context.vllm_config) >= MOST_TOKENS:
        return f"there are more than {MOST_TOKENS - 1} drafts"
    if gdn.head_k_dim != gdn.head_v_dim or gdn.head_k_dim not in (16, 32, 64, 128):
        return "its key and value heads do not share a size of 16, 32, 64 or 128"
    if gdn.conv1d.bias is not None or gdn.activation not in ("silu", "swish") or gdn.beta_scale != 1:
        return "its convolution or its gates are not the usual ones"
    if gdn.get_state_dtype()[0] != context.model_config.dtype:
        return "the convolution's cache has another type than the activations"
    return obstacles.no_kernels(context)


def parameters_and_cache(gdn: Any) -> tuple[Parameters, Cache]:
    history, states = gdn.kv_cache[:2]
    return (
        Parameters(gdn.conv1d.weight.flatten(1), gdn.A_log, gdn.dt_bias),
        Cache(history if names.is_conv_state_dim_first() else history.transpose(1, 2), states),
    )


def rings_of(gdn: Any) -> Rings:
    return Rings(*gdn.kv_cache[2:5])


def drafted_cursors(gdn: Any) -> Drafted:
    """The model runner moves them on once it knows which drafts stand."""
    trackers = gdn._replayssm_ring_start, gdn._replayssm_prev_num_accepted
    return Drafted(*trackers, window=gdn.replayssm_buffer_len, tokens=gdn.num_spec + 1)


def plain_cursors(gdn: Any, step: Any, slots: Tensor) -> Plain:
    """The first layer of a cache group launches the kernel that writes them, and the others only read them."""
    if gdn._plans_replayssm_decode:
        names.plan_replayssm_decode(
            gdn._replayssm_ring_start,
            slots,
            step.write_pos_d,
            step.is_flush_d,
            buffer_len=gdn.replayssm_buffer_len,
            seq_lens=step.replayssm_seq_lens_d,
            align_block_size=step.replayssm_align_block_size,
        )
    return Plain(flushes=step.is_flush_d, held=step.write_pos_d)


def made_up_cache(gdn: Any, slots: int, draw: Callable[..., Tensor]) -> tuple[Tensor, ...]:
    """In the layer's sizes, for a check. Under ReplaySSM the rings are full, empty and half full in turn."""
    parts = [draw(slots, *shape) for shape in gdn.get_state_shape()]
    parts[1] /= 8
    if gdn.use_replayssm:
        updates, keys, gates, trackers = parts[2:]
        places, window = gates.shape[-1], gdn.replayssm_buffer_len
        fill = torch.tensor([window, 0, window // 2], device=gates.device)
        held = fill[torch.arange(slots, device=gates.device) // (gdn.num_spec + 1) % 3]
        updates /= 4
        keys /= keys.norm(dim=-1, keepdim=True)
        gates[:] = (-gates.abs() / 64).cumsum(-1).roll(places - 2, -1)
        trackers[:, 0], trackers[:, 1] = (
            (places - 2, held) if gdn.num_spec else (held.clamp(max=window - 1), 0)
        )
    return tuple(part.to(dtype) for part, dtype in zip(parts, gdn.get_state_dtype(), strict=True))
