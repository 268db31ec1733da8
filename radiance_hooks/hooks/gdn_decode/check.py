"""The check at load: one step on a made-up cache of the layer's sizes, against the torch twin."""

from typing import Any

import torch

from radiance_hooks import LoadContext
from radiance_hooks.toolkit import checks
from radiance_kernels import gdn as kernels
from radiance_kernels import reference

_REQUESTS = 3
_LIMIT = 0.02


def check_step(gdn: Any, context: LoadContext) -> None:
    sizes = len(gdn.A_log), gdn.head_v_dim, *gdn.conv1d.weight.flatten(1).shape, gdn.num_spec + 1
    types, device = gdn.get_state_dtype()[:2], context.vllm_config.device_config.device
    checks.once("the GDN decode step", (sizes, types), lambda: _check(sizes, types, device))


def _check(sizes: tuple[int, ...], types: tuple[torch.dtype, ...], device: torch.device) -> None:
    (values, dim, channels, width, each), (dtype, state_dtype) = sizes, types
    draw, tokens = checks.normal("cpu"), _REQUESTS * each
    step = [draw(tokens, size).to(dtype) for size in (channels, values, values)]
    parameters = [(draw(channels, width) / 2).to(dtype), draw(values) / 4 - 2, draw(values).to(dtype)]
    history = draw(tokens + 1, width - 2 + each, channels).to(dtype).mT
    cache = [history, (draw(tokens + 1, values, dim, dim) / 8).to(state_dtype)]
    indices = [torch.arange(tokens, 0, -1).view(_REQUESTS, each)]
    if each > 1:
        indices += [torch.arange(_REQUESTS + 1) * each, torch.arange(_REQUESTS) % each + 1]

    def run(function: Any, where: torch.device | str) -> list[torch.Tensor]:
        def moved(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
            return [tensor.to(where, copy=True) for tensor in tensors]

        out = torch.full((tokens, values, dim), torch.nan, dtype=dtype, device=where)
        after, requests = (
            kernels.Cache(*moved(cache)),
            kernels.Requests(*moved([part.int() for part in indices])),
        )
        function(out, *moved(step), kernels.Parameters(*moved(parameters)), after, requests)
        return [out.flatten(0, 1), after.history.flatten(1), after.states.flatten(0, 1).flatten(1)]

    for actual, expected in zip(
        run(kernels.gdn_decode, device), run(reference.gdn_decode, "cpu"), strict=True
    ):
        checks.compare(actual, expected, _LIMIT)
