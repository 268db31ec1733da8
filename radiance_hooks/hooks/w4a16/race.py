"""The race of routed experts against vLLM's back end, before they are repacked."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from radiance_hooks import LoadContext
from radiance_hooks.binding import compat
from radiance_hooks.hooks.w4a16 import HOOK
from radiance_hooks.race import contest
from radiance_hooks.race.contest import Heat
from radiance_hooks.toolkit import checks, numerics
from radiance_kernels.moe import ChosenExperts

_TOKENS = 1, 8, 32, 256, 4096


def why_experts_lose(
    layer: Any,
    weights: str,
    kernels: ChosenExperts,
    stock_repack: Callable[[Any], None],
    context: LoadContext,
) -> str | None:
    method, experts, config = layer.quant_method, kernels.experts, context.vllm_config
    counts = sorted({min(count, config.scheduler_config.max_num_batched_tokens) for count in _TOKENS})
    draw = numerics.normal(experts.tensors[0].device)

    def heat(tokens: int) -> Heat:
        x = draw(tokens, experts.shape[1]).to(kernels.dtype)
        shares, ids = draw(tokens, layer.global_num_experts).softmax(1).topk(kernels.top_k)
        ids = ids.int()
        return Heat(
            tokens,
            lambda: method.apply(layer, x.clone(), shares, ids, None, None),
            lambda: kernels(x.clone(), ids, shares),
        )

    @contextlib.contextmanager
    def heats() -> Iterator[list[Heat]]:
        with checks.as_stock(layer, method, stock_repack), compat.forward_context(config):
            yield list(map(heat, counts))

    name = "{} experts alone, {} x {} x {}".format(weights, *experts.shape)
    shapes = tuple(tuple(part.shape) for part in experts.tensors)
    outcome = contest.race(
        HOOK, name, (type(method).__name__, shapes, kernels.top_k, counts[-1]), heats, context
    )
    largest = compat.largest_decode_step(config)
    return contest.why_not_ours(HOOK, name, outcome, lambda found: found.wins_throughout(largest))
