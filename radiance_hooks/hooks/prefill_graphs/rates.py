"""How fast this card multiplies and reads."""

import contextlib
from typing import NamedTuple

import torch

from radiance_hooks import LoadContext
from radiance_hooks.hooks.prefill_graphs import HOOK
from radiance_hooks.race import contest
from radiance_hooks.race.contest import Heat
from radiance_hooks.toolkit import numerics

_TOKENS, _ROWS, _DEPTH = 2048, 16384, 4096


class Rates(NamedTuple):
    """The defaults are an H100's."""

    products: float = 350e12  # 16-bit weights times tokens in a second
    bytes: float = 2.7e12


def of_this_card(context: LoadContext) -> Rates:
    """From one matrix, with one token and with many."""

    def heats() -> contextlib.nullcontext[list[Heat]]:
        draw, dtype = numerics.normal(context.vllm_config.device_config.device), context.model_config.dtype
        x, weight = (
            draw(_TOKENS, _DEPTH).to(dtype),
            draw(_TOKENS, _DEPTH).to(dtype).repeat(_ROWS // _TOKENS, 1),
        )
        return contextlib.nullcontext(
            [
                Heat(1, None, lambda: torch.mm(x[:1], weight.T)),
                Heat(_TOKENS, None, lambda: torch.mm(x, weight.T)),
            ]
        )

    is_on_a_card = context.vllm_config.device_config.device.type == "cuda"
    if not is_on_a_card or (outcome := contest.race(HOOK, "the card's rates", (), heats, context)) is None:
        return Rates()
    one, many = (lap.ours_us / 1e6 for lap in outcome.laps)
    return Rates(_TOKENS * _ROWS * _DEPTH / many, 2 * _ROWS * _DEPTH / one)
