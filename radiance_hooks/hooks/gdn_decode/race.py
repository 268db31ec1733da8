"""The race of a decode step against vLLM's own layer, each between the projection and the gated norm."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from radiance_hooks import LoadContext
from radiance_hooks.binding import compat
from radiance_hooks.hooks.gdn_decode import HOOK
from radiance_hooks.hooks.gdn_decode.check import made_up_step
from radiance_hooks.hooks.gdn_decode.site import Decoder
from radiance_hooks.race import contest
from radiance_hooks.race.contest import Heat
from radiance_hooks.toolkit import checks, numerics
from radiance_hooks.toolkit.gdn import made_up_cache
from radiance_kernels import gdn_norm_quant

_REQUESTS = 1, 8


def why_slower(gdn: Any, decoder: Decoder, context: LoadContext) -> str | None:
    config, draw = context.vllm_config, numerics.normal(gdn.A_log.device)
    each, heads, channels = compat.verified_drafts(config) + 1, len(gdn.A_log), len(gdn.conv1d.weight)

    def heat(requests: int) -> Heat:
        tokens, width = requests * each, heads * gdn.head_v_dim
        widths = gdn.in_proj_qkvz.input_size, channels + width, 2 * heads
        x, qkvz, ba = (draw(tokens, size).to(context.model_config.dtype) for size in widths)
        slots = torch.arange(tokens, 0, -1, dtype=torch.int32, device=ba.device).view(requests, each)
        step, out = {gdn.prefix: made_up_step(slots)}, ba.new_empty(tokens, heads, gdn.head_v_dim)

        def run(is_ours: bool) -> None:
            with compat.forward_context(config, step):
                # Ours may read its state while the projection runs. vLLM's convolution works in place.
                projected = compat.call_on_this_rank(gdn.in_proj_qkvz, x) if decoder.early else qkvz.clone()
                if not is_ours and getattr(gdn, compat.packed_gdn_switch(gdn)):
                    gdn._forward_core_fused_norm_packed(projected, ba, out)
                    return
                inputs = projected[:, :channels], *ba.chunk(2, 1), out
                decoder.run(gdn, *inputs) if is_ours else gdn._forward_core(*inputs)
            gdn_norm_quant(out.flatten(1), projected[:, channels:], gdn.norm.weight, gdn.norm.eps, plain=True)

        return Heat(tokens, lambda: run(False), lambda: run(True))

    @contextlib.contextmanager
    def heats() -> Iterator[list[Heat]]:
        with checks.tentatively(gdn):
            gdn.kv_cache = made_up_cache(gdn, _REQUESTS[-1] * each + 1, draw)
            yield list(map(heat, _REQUESTS))

    name, variant = (
        f"GDN step, {heads} heads",
        (each, decoder.early, gdn.get_state_shape(), gdn.get_state_dtype()),
    )
    outcome = contest.race(HOOK, name, variant, heats, context)
    return contest.why_not_ours(HOOK, name, outcome, lambda found: found.speed_up() >= found.margin)
