"""The check at load: one step on a made-up cache of the layer's sizes, against vLLM's own layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from radiance_hooks import LoadContext
from radiance_hooks.binding import compat, names
from radiance_hooks.hooks.gdn_decode.site import Decoder
from radiance_hooks.toolkit import checks

_REQUESTS = 3
_LIMIT = 0.02


def check_step(gdn: Any, decoder: Decoder, context: LoadContext) -> None:
    variant = checks.build_of(gdn), gdn.get_state_shape(), gdn.get_state_dtype(), decoder.drafts
    checks.once("the GDN decode step", variant, lambda: _check(gdn, decoder, context))


def _check(gdn: Any, decoder: Decoder, context: LoadContext) -> None:
    config, device = context.vllm_config, gdn.A_log.device
    each, draw = compat.verified_drafts(config) + 1, checks.normal(device)
    tokens, values, channels = _REQUESTS * each, len(gdn.A_log), len(gdn.conv1d.weight)
    inputs = [draw(tokens, size).to(context.model_config.dtype) for size in (channels, values, values)]
    (history_shape, state_shape), (history_type, state_type) = gdn.get_state_shape(), gdn.get_state_dtype()
    cache = (
        draw(tokens + 1, *history_shape).to(history_type),
        (draw(tokens + 1, *state_shape) / 8).to(state_type),
    )

    def results(step: Callable[..., object]) -> list[Tensor]:
        out = inputs[0].new_full((tokens, values, gdn.head_v_dim), torch.nan)
        history, states = gdn.kv_cache = tuple(part.clone() for part in cache)
        with compat.forward_context(config, {gdn.prefix: _metadata(each, device)}):
            step(*(part.clone() for part in inputs), out)
        return [out.flatten(0, 1), history.flatten(1), states.flatten(0, 1).flatten(1)]

    with checks.tentatively(gdn):
        # Dummy weights would leave every result near zero.
        gdn.conv1d.weight.data = (draw(*gdn.conv1d.weight.shape) / 2).to(gdn.conv1d.weight.dtype)
        gdn.A_log.data, gdn.dt_bias.data = (
            (draw(values) / 4 - 2).to(gdn.A_log.dtype),
            draw(values).to(gdn.dt_bias.dtype),
        )
        expected = results(gdn._forward_core)
        actual = results(lambda *given: decoder.run(gdn, *given))
    with checks.beside(type(gdn).__name__):
        for pair in zip(actual, expected, strict=True):
            checks.compare(*pair, _LIMIT)


def _metadata(each: int, device: torch.device) -> Any:
    """Of a step in which every request decodes `each` tokens."""
    tokens = _REQUESTS * each
    slots = torch.arange(tokens, 0, -1, dtype=torch.int32, device=device)
    requests = torch.arange(_REQUESTS + 1, dtype=torch.int32, device=device)
    plain, drafted = (_REQUESTS, 0) if each == 1 else (0, _REQUESTS)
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
        step.non_spec_state_indices_tensor, step.non_spec_query_start_loc = slots, requests
    else:
        step.spec_state_indices_tensor, step.spec_query_start_loc = slots.view(-1, each), requests * each
        step.spec_sequence_masks, step.num_accepted_tokens = requests[1:] > 0, requests[:-1] % each + 1
    return step
