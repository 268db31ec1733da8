"""The race of a block against vLLM's own modules, which decides up to how many tokens a step is ours."""

import contextlib
import copy
import functools
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from radiance_hooks import LoadContext
from radiance_hooks.binding import compat
from radiance_hooks.hooks.moe_block import HOOK
from radiance_hooks.linears import experts
from radiance_hooks.race import contest
from radiance_hooks.race.contest import Entrant, Heat
from radiance_hooks.race.store import Lap
from radiance_hooks.toolkit import checks, numerics
from radiance_kernels.gemm.plans import Plan
from radiance_kernels.moe import MoeBlock, plans

_TOKENS = 1, 4, 8, 16, 64, 256, 1024, 4096


def race_block(runner: Any, block: MoeBlock, context: LoadContext) -> int | str | None:
    """The most tokens for which our block wins, or why it never wins, or None if there is no race.

    `block` is left with the plans that were fastest.
    """
    most = context.vllm_config.scheduler_config.max_num_batched_tokens
    counts = sorted({min(count, most) for count in _TOKENS})

    @contextlib.contextmanager
    def heats() -> Iterator[list[Heat]]:
        with checks.tentatively(runner, runner.moe_config), compat.forward_context(context.vllm_config):
            runner.moe_config.skip_final_all_reduce = True
            runner._forward_entry = lambda *given: runner._forward_impl(*given[:4])
            yield [_heat(runner, block, tokens) for tokens in counts]

    name = "{} experts, {} x {} x {}".format(experts.format_of(block.routed), *block.routed.shape)
    back_end = type(experts.back_end_of(runner.routed_experts)).__name__
    outcome = contest.race(HOOK, name, (back_end, block.router.sizes, counts[-1]), heats, context)
    reason = contest.why_not_ours(HOOK, name, outcome, lambda found: found.wins(found.laps[0]))
    if reason or outcome is None:
        return reason
    if any(lap.plan for lap in outcome.laps):
        block.use(tuned_plans(block, outcome.laps))
    won = list(itertools.takewhile(outcome.wins, outcome.laps))
    return sys.maxsize if len(won) == len(outcome.laps) else won[-1].tokens if won else None


def tuned_plans(block: MoeBlock, laps: Sequence[Lap]) -> dict[float, Plan]:
    """Larger steps than were raced keep their plan, because one for few tokens cannot serve them."""
    raced: dict[float, Plan] = {
        next(most for most in _TOKENS if most >= lap.tokens): lap.plan or block.plan_for(lap.tokens)
        for lap in laps
    }
    return raced | {math.inf: block.choices[math.inf]}


def _heat(runner: Any, block: MoeBlock, tokens: int) -> Heat:
    like = block.router.weight
    x = numerics.normal(like.device)(tokens, like.shape[1]).to(like.dtype)
    apart = runner.shared_experts if block.shared is None else None

    def ours(kernels: MoeBlock) -> Any:
        given = x.clone()
        on_side_stream = apart is not None and apart.maybe_forward_async(given)
        out = kernels(given).out
        if apart is None:
            return out
        if on_side_stream:
            apart.wait()
        return out + (apart.output if on_side_stream else apart._layer(given))

    def stock() -> Any:
        given = x.clone()  # vLLM may write its result there
        return runner(hidden_states=given, router_logits=given)

    def others() -> Iterator[Entrant]:
        for plan in plans.candidates(block.routed, block.router.top_k, tokens):
            other = copy.copy(block)
            other.use({tokens: plan})
            yield Entrant(functools.partial(ours, other), plan)

    return Heat(tokens, stock, functools.partial(ours, block), others())
