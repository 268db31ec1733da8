"""The check at load: one step on a made-up cache of the layer's sizes, against vLLM's own layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from radiance_hooks import LoadContext
from radiance_hooks.binding import compat, names
from radiance_hooks.hooks.gdn_decode import many_drafts
from radiance_hooks.hooks.gdn_decode.site import Decoder
from radiance_hooks.toolkit import checks, numerics
from radiance_hooks.toolkit.gdn import made_up_cache

_REQUESTS = 3
_LIMIT = 0.02


def check_step(gdn: Any, decoder: Decoder, context: LoadContext) -> None:
    variant = checks.build_of(gdn), gdn.get_state_shape(), gdn.get_state_dtype(), decoder.drafts
    checks.once("the GDN decode step", variant, lambda: _check(gdn, decoder, context))


def _check(gdn: Any, decoder: Decoder, context: LoadContext) -> None:
    config, device = context.vllm_config, gdn.A_log.device
    drafts, draw = compat.verified_drafts(config), numerics.normal(device)
    each = min(drafts + 1, many_drafts.STOCK_TOKENS) if gdn.use_replayssm else drafts + 1
    tokens, values, channels = _REQUESTS * each, len(gdn.A_log), len(gdn.conv1d.weight)
    inputs = [draw(tokens, size).to(context.model_config.dtype) for size in (channels, values, values)]
    slots = torch.arange(tokens, 0, -1, dtype=torch.int32, device=device).view(_REQUESTS, each)
    cache = made_up_cache(gdn, tokens + 1, draw)

    def results(step: Callable[..., object]) -> list[Tensor]:
        out = inputs[0].new_full((tokens, values, gdn.head_v_dim), torch.nan)
        gdn.kv_cache = tuple(part.clone() for part in cache)
        with compat.forward_context(config, {gdn.prefix: made_up_step(slots)}):
            step(*(part.clone() for part in inputs), out)
        history, *others = gdn.kv_cache[:5]
        return [out.flatten(0, 1), history.flatten(1), *(part.flatten(0, 1).flatten(1) for part in others)]

    with checks.tentatively(gdn):
        # Dummy weights would leave every result near zero.
        gdn.conv1d.weight.data = (draw(*gdn.conv1d.weight.shape) / 2).to(gdn.conv1d.weight.dtype)
        gdn.A_log.data, gdn.dt_bias.data = (
            (draw(values) / 4 - 2).to(gdn.A_log.dtype),
            draw(values).to(gdn.dt_bias.dtype),
        )
        ours = [results(lambda *given: decoder.run(gdn, *given))]
        if each <= drafts:
            many_drafts.is_checked = True
            try:
                ours.append(results(gdn._forward_core))
            finally:
                many_drafts.is_checked = False
            gdn.num_spec = each - 1
        expected = results(gdn._forward_core)
    with checks.beside(type(gdn).__name__):
        for actual in ours:
            for pair in zip(actual, expected, strict=True):
                numerics.compare(*pair, _LIMIT)
    many_drafts.is_checked = len(ours) > 1


def made_up_step(slots: Tensor) -> Any:
    """vLLM's metadata for a step in which every request decodes a token for each of its slots."""
    (count, each), tokens = slots.shape, slots.numel()
    requests = torch.arange(count + 1, dtype=torch.int32, device=slots.device)
    plain, drafted = (count, 0) if each == 1 else (0, count)
    step = names.GDNAttentionMetadata(
        num_prefills=0,
        num_prefill_tokens=0,
        num_decodes=plain,
        num_decode_tokens=plain,
        num_spec_decodes=drafted,
        num_spec_decode_tokens=drafted * each,
        num_actual_tokens=tokens,
    )
    if each == 1:
        step.non_spec_state_indices_tensor, step.non_spec_query_start_loc = slots[:, 0], requests
        step.write_pos_d, step.is_flush_d = requests[1:].clone(), (requests[1:] % 4).to(torch.int8)
    else:
        step.spec_state_indices_tensor, step.spec_query_start_loc = slots, requests * each
        step.spec_sequence_masks, step.num_accepted_tokens = requests[1:] > 0, requests[:-1] % each + 1
    return step
