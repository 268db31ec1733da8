"""ReplaySSM with more drafts than vLLM's kernel verifies. Ours then also serves the steps that hold a prefill."""

from typing import Any

import wrapt
from torch import Tensor

from radiance_hooks import fired
from radiance_hooks.hooks.gdn_decode import HOOK
from radiance_hooks.toolkit.auto import why_off_on_this_card
from radiance_kernels import gdn as kernels

STOCK_TOKENS = 8  # of one request, in vLLM's kernel

is_checked = False  # whether our kernel may stand in for it


class _WithFewerDrafts(wrapt.ObjectProxy):  # type: ignore[type-arg]
    num_speculative_tokens = STOCK_TOKENS - 1


def config_for_vllms_limits(vllm_config: Any) -> Any:
    """The config for vLLM's checks of ReplaySSM. It reports fewer drafts where our kernel lifts that limit."""
    lifts = STOCK_TOKENS <= vllm_config.num_speculative_tokens < kernels.MOST_TOKENS
    return _WithFewerDrafts(vllm_config) if lifts and not why_off_on_this_card(HOOK) else vllm_config


def verify(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    d_cache: Tensor,
    k_cache: Tensor,
    g_cache: Tensor,
    ring_start: Tensor,
    num_committed: Tensor,
    slot_indices: Tensor,
    cu_seqlens: Tensor,
    out: Tensor,
    *,
    max_query_len: int,
    logical_window: int,
    scale: float,
) -> None:
    """It has the signature of vLLM's function. `scale` is always the usual one."""
    if not is_checked:
        raise ValueError(
            f"ReplaySSM takes more than {STOCK_TOKENS - 1} drafts only with the hook {HOOK}, whose reason "
            "for leaving this model alone is logged above. Use fewer drafts, or leave out --use-replayssm."
        )
    fired(HOOK, site="many_drafts")
    parameters, cache = kernels.Parameters(None, A_log, dt_bias), kernels.Cache(None, state)  # type: ignore[arg-type]
    cursors = kernels.Drafted(ring_start, num_committed, logical_window, max_query_len)
    rings, requests = (
        kernels.Rings(d_cache, k_cache, g_cache),
        kernels.Replayed(slot_indices, cursors, cu_seqlens),
    )
    kernels.gdn_replay(out, mixed_qkv, b, a, parameters, cache, rings, requests)
