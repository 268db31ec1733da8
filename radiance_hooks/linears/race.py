"""The race of a linear: our GEMM against vLLM's own module, each between two producers, as in a layer."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from radiance_hooks import LoadContext
from radiance_hooks.binding import compat
from radiance_hooks.linears.base import Linear
from radiance_hooks.linears.check import check_gemm
from radiance_hooks.linears.gemm import Gemm
from radiance_hooks.linears.inputs import PLAIN, InputFormat
from radiance_hooks.race import contest
from radiance_hooks.race.contest import Entrant, Heat, Outcome
from radiance_hooks.toolkit import checks, numerics
from radiance_kernels import gate_mul_quant
from radiance_kernels.gemm.candidates import candidates
from radiance_kernels.gemm.matrix import STORED_TOKENS
from radiance_kernels.gemm.plans import Row

Choices = tuple[Row, ...] | None  # None leaves a GEMM its proposed plans
_HEAD_ROWS, _HEAD_TOKENS = 100_000, 256  # a head gets one token for each request or draft, and no prompt


def race_gemm(
    hook: str,
    linear: Linear,
    gemm: Gemm,
    context: LoadContext,
    stock_repack: Callable[[Any], None] | None = None,
) -> Choices | str:
    """The plans for `gemm`, or why the layer is to stay with vLLM. Raises `KernelError`.

    `stock_repack` is for a layer that is still loading: vLLM's kernel needs it before it can run.
    """
    proposed, layer = gemm.ours.choices, linear.layer
    most = min(context.vllm_config.scheduler_config.max_num_batched_tokens, proposed[-1].tokens)
    most = min(most, _HEAD_TOKENS) if gemm.rows >= _HEAD_ROWS else most
    rows = [row for row, start in zip(proposed, gemm.ours.token_buckets, strict=True) if start <= most]

    @contextlib.contextmanager
    def heats() -> Iterator[list[Heat]]:
        with checks.as_stock(layer, linear.kernel, stock_repack):
            yield [_heat(linear, gemm, min(row.tokens, most), stock_repack is None) for row in rows]

    name = f"{gemm.NAME} {gemm.rows} x {gemm.ours.depth}"
    shapes = tuple(tuple(part.shape) for part in gemm.ours.matrix.tensors)
    outcome = contest.race(hook, name, (type(linear.kernel).__name__, shapes, most), heats, context)

    def wins(outcome: Outcome) -> bool:
        if gemm.MOST_TOKENS is None:
            return outcome.wins_throughout(compat.largest_decode_step(context.vllm_config))
        return any(map(outcome.wins, outcome.laps))

    reason = contest.why_not_ours(hook, name, outcome, wins)
    if reason or outcome is None:
        return reason
    is_overruled, raced = not wins(outcome), []
    for row, lap in zip(proposed, outcome.laps, strict=False):
        row = row if lap.plan is None else Row(row.tokens, lap.plan, lap.expand)
        raced.append(
            row._replace(ours_us=0 if is_overruled else lap.ours_us * outcome.margin, stock_us=lap.stock_us)
        )
    return *raced, *proposed[len(raced) :]


def _heat(linear: Linear, gemm: Gemm, tokens: int, is_loaded: bool) -> Heat:
    x = numerics.normal(gemm.ours.matrix.device)(tokens, gemm.ours.depth).to(gemm.dtype)
    stocks_input = linear.input if is_loaded and linear.input.dynamic else PLAIN

    def between_producers(written: InputFormat, multiply: Callable[[Tensor, Any], Tensor]) -> Tensor:
        q, scale = gate_mul_quant(x, None, **written.options())
        return gate_mul_quant(multiply(q, scale), None, plain=True)[0]

    def stock(q: Tensor, scale: Any) -> Tensor:
        return compat.call_on_this_rank(linear.layer, stocks_input.carry(q, scale, x.dtype))

    def others() -> Iterator[Entrant]:
        for row in candidates(gemm.ours.matrix, max(8, 2 ** (tokens - 1).bit_length()), gemm.dtype):
            ours = copy.copy(gemm.ours)
            ours.use([row])
            yield Entrant(functools.partial(between_producers, gemm.input, ours), row.plan, row.expand)

    proposed = functools.partial(between_producers, gemm.input, gemm.ours)
    return Heat(tokens, functools.partial(between_producers, stocks_input, stock), proposed, others())


def proven_gemm(hook: str, linear: Linear, context: LoadContext) -> Gemm | str:
    """Our GEMM, raced and checked, for a linear whose weights keep vLLM's layout. Or why it is to stay with vLLM."""
    gemm = linear.new_gemm(context)
    if isinstance(choices := race_gemm(hook, linear, gemm, context), str):
        return choices
    check_gemm(
        linear, gemm.checked(linear.weights, linear.biases, STORED_TOKENS, choices), linear.weights, context
    )
    return gemm
