"""The check at load: one step of every kind of request on a made-up cache, against the torch twin."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from radiance_hooks import LoadContext
from radiance_hooks.binding import compat
from radiance_hooks.toolkit import checks, numerics
from radiance_hooks.toolkit.gdn import made_up_cache
from radiance_kernels import gdn as kernels
from radiance_kernels import reference

_LIMIT = 0.02
_PADDING = 3


def check_step(gdn: Any, chunked: Callable[..., object] | None, context: LoadContext) -> None:
    each = compat.verified_drafts(context.vllm_config) + 1
    sizes = len(gdn.A_log), gdn.head_v_dim, *gdn.conv1d.weight.flatten(1).shape, each
    variant = sizes, gdn.get_state_shape(), gdn.get_state_dtype()
    device = context.vllm_config.device_config.device
    checks.once("the GDN step of mixed requests", variant, lambda: _check(gdn, sizes, chunked, device))


def _check(
    gdn: Any, sizes: tuple[int, ...], chunked: Callable[..., object] | None, device: torch.device
) -> None:
    (values, dim, channels, width, each), (dtype, state_dtype) = sizes, gdn.get_state_dtype()[:2]
    prompt, checkpoint = (6, 0) if chunked is None else (70, 64)
    columns = [each, 2, prompt], [False, True, False], [each > 1, False, False], [0, 0, checkpoint]
    batch, tokens = kernels.Batch(*map(np.array, columns)), sum(columns[0])
    draw, count = numerics.normal(device), 3 * each + 2
    step = [draw(tokens + _PADDING, size).to(dtype) for size in (channels, values, values)]
    parameters = kernels.Parameters(
        (draw(channels, width) / 2).to(dtype), draw(values) / 4 - 2, draw(values).to(dtype)
    )
    ours = kernels.Cache(
        draw(count, width - 2 + each, channels).to(dtype).mT,
        (draw(count, values, dim, dim) / 8).to(state_dtype),
    )
    twins = kernels.Cache(*(part.clone() for part in ours))
    lists = (
        [list(range(1 + at * each, 1 + (at + 1) * each)) for at in range(3)],
        [each] * 3,
        [0, 0, count - 1],
    )
    slots, accepted, checkpoint_slots = (
        torch.tensor(part, dtype=torch.int32, device=device) for part in lists
    )
    actual, expected = (step[0].new_full((tokens + _PADDING, values, dim), torch.nan) for _ in range(2))

    replay = _full_rings(gdn, count, draw) if gdn.use_replayssm else None
    twins_slots, (mixed_qkv, b, a) = slots.clone(), step
    twins_slots[0] *= replay is None
    reference.gdn_mixed(
        expected, mixed_qkv, b, a, parameters, twins, batch, twins_slots, accepted, checkpoint_slots
    )
    if replay is not None:  # the first request decodes
        rings = kernels.Rings(*(part.clone() for part in replay[0]))
        starts, history = (slots.new_tensor([0, each]), accepted[:1]) if each > 1 else (None, None)
        first = kernels.Replayed(slots[:1, 0], replay[1], starts, history)
        reference.gdn_replay(
            expected[:each], mixed_qkv[:each], b[:each], a[:each], parameters, twins, rings, first
        )

    tables = kernels.Slots(kernels.Schedule(128, 3, each, chunked is not None, device, replay is not None))
    tables.schedule.write(batch, accepted)
    tables.write(slots, checkpoint_slots)
    kernels.gdn_mixed(actual, mixed_qkv, b, a, parameters, ours, tables, chunked, replay)
    numerics.compare(actual[:tokens].flatten(1), expected[:tokens].flatten(1), _LIMIT)
    numerics.compare(ours.history.flatten(1), twins.history.flatten(1), 0)
    numerics.compare(ours.states.flatten(0, 1).flatten(1), twins.states.flatten(0, 1).flatten(1), _LIMIT)


def _full_rings(
    gdn: Any, slots: int, draw: Callable[..., torch.Tensor]
) -> tuple[kernels.Rings, kernels.Drafted | kernels.Plain]:
    """ReplaySSM rings that are full, so that the next step flushes them into the states."""
    rings, window = kernels.Rings(*made_up_cache(gdn, slots, draw)[2:5]), gdn.replayssm_buffer_len
    ones = rings.gates.new_ones(slots, dtype=torch.int32)
    if gdn.num_spec:
        return rings, kernels.Drafted(
            ones * (rings.gates.shape[-1] - 2), ones * window, window, gdn.num_spec + 1
        )
    return rings, kernels.Plain(ones.to(torch.int8), ones * (window - 1))
