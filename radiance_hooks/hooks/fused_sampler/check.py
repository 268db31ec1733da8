"""The check at load: under a seed, vLLM's own sampler and our routes must give the same tokens.

It uses the first slot, before any request has one. It also compiles every variant of the kernels that a server meets.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from radiance_hooks.binding import names
from radiance_hooks.hooks.fused_sampler.routes import Routes, Step
from radiance_hooks.toolkit import checks, numerics
from radiance_kernels.sampling import Ids, Shard

_REQUESTS, _LIKELY = 8, 48
_PENALTIES = {"repetition_penalty": 1.13, "frequency_penalty": 0.21, "presence_penalty": 0.37}
_SETTINGS: tuple[dict[str, Any], ...] = (
    {"temperature": 0.8, "top_k": 12, "top_p": 0.8, "min_p": 0.3, "logit_bias": {0: 4.03}, **_PENALTIES},
    {"temperature": 1.3},
    {"temperature": 0, "allowed_token_ids": [0, 1], **_PENALTIES},
)


def check_routes(routes: Routes, sampler: Any, rejector: Any, dtype: torch.dtype, ids: Ids | None) -> None:
    """`ids` are this rank's, if it is to sample from its shard. Raises `KernelError`."""

    def check() -> None:
        for seed, settings in enumerate(_SETTINGS):
            sampler.add_request(0, names.SamplingParams(seed=seed, **settings))
            routes.add_request(0)
            sampler.apply_staged_writes()
            step = _made_up_step(sampler, 1, dtype)
            _compare(routes.sample(*step), sampler.sample(*step))
            _check_shard(routes, step, ids, lambda step: routes.sample(*step))
            if rejector is not None:
                width = rejector.num_speculative_steps + 1
                step = _made_up_step(sampler, width, dtype)
                starts = width * torch.arange(_REQUESTS + 1).to(step.input_ids)
                given = step.for_verifying(starts)
                _compare(routes.verify(rejector, **given), rejector._verify(**given))
                _check_shard(routes, step, ids, functools.partial(_verified, routes, rejector, starts))

    checks.once("the sampler", id(sampler), check)


def _verified(routes: Routes, rejector: Any, starts: Tensor, step: Step) -> tuple[Tensor, ...] | None:
    return routes.verify(rejector, **step.for_verifying(starts))


def _check_shard(routes: Routes, step: Step, ids: Ids | None, run: Callable[[Step], Any]) -> None:
    """Compares sampling from this rank's shard with sampling from the whole row.

    The other ranks' logits count as -inf, so no rank waits for another here.
    """
    if ids is None or not routes.suits_shards(step.idx_mapping_np, len(step.logits)):
        return

    def among_idle_ranks(own: Tensor) -> Tensor:
        return torch.cat([own, *[torch.full_like(own, -torch.inf)] * (names.get_tp_group().world_size - 1)])

    own = torch.nn.functional.pad(
        step.logits[:, ids.first : ids.end], (0, (ids.first - ids.end) % 64)
    ).contiguous()
    step.logits[:, : ids.first] = step.logits[:, ids.end :] = -torch.inf
    expected, routes.shard = run(step), Shard(ids, among_idle_ranks)
    try:
        _compare(run(step._replace(logits=own)), expected)
    finally:
        routes.shard = None


def tokens_of(result: tuple[Tensor, ...]) -> list[list[int]]:
    """Each request's tokens, from what `sample` or `_verify` returns."""
    if len(result) == 2:
        return result[0][:, None].tolist()
    return [row[:count] for row, count in zip(result[1].tolist(), result[2].tolist(), strict=True)]


def _compare(ours: tuple[Tensor, ...] | None, stock: tuple[Tensor, ...]) -> None:
    if ours is not None and tokens_of(ours) != tokens_of(stock):
        raise ArithmeticError("it gives other tokens than vLLM")


def _made_up_step(sampler: Any, width: int, dtype: torch.dtype) -> Step:
    """A few tokens are likely, with logits that differ even in 16 bits. Each draft is the likeliest of its row."""
    state, count = sampler.penalties_state, _REQUESTS * width
    vocabulary, device = state.output_bin_counts.shape[1], state.output_bin_counts.device
    likely = numerics.spread(vocabulary, min(_LIKELY, vocabulary)).to(device)
    ranks = numerics.normal(device)(count, len(likely)).argsort(1)
    padded = -(-vocabulary // 64) * 64  # as a head's rows are, for which Triton compiles another variant
    logits = torch.full((count, padded), -30, dtype=dtype, device=device)[:, :vocabulary]
    logits[:, likely] = (3 - ranks / 8 - (ranks > 0) * 0.5).to(dtype)
    state.output_bin_counts[0, likely] = (likely % 3).int()
    state.prompt_bin_mask[0] = 0x55555555
    slots = torch.zeros(count, dtype=torch.int64, device=device)
    return Step(
        logits=logits,
        expanded_idx_mapping=slots,
        idx_mapping=slots[:_REQUESTS],
        idx_mapping_np=np.zeros(_REQUESTS, np.intp),
        pos=torch.arange(count, device=device),
        input_ids=logits.argmax(1).roll(1).int(),
        expanded_local_pos=torch.arange(count, dtype=torch.int32, device=device) % width,
        seq_lens_upper_bound_np=np.full(_REQUESTS, count, np.int32),
    )
