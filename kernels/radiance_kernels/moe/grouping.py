"""The experts for several tokens: group the tokens by expert, run two GEMMs for each group, and add up the results.

A pair is one token with one of its experts. Pairs are numbered token by token, with the shared expert last. A
group is a row of the table: up to `COLUMNS` pairs of one expert, each as `expert << 16 | pair`, and then -1. The
shared expert's groups come first, and unused rows last.
"""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from radiance_kernels.common.launch import await_inputs, target_of
from radiance_kernels.moe.routing import shared_weight, store_routes, top_k
from radiance_kernels.moe.weights import Router

Gemm = Callable[[Tensor, Tensor, Tensor, int], None]  # out, x, the table, and the shared expert's groups


@triton.jit(do_not_specialize=["tokens", "groups"])
def group(
    table: tl.tensor,
    all_ids: tl.tensor,
    all_weights: tl.tensor,
    logits: tl.tensor,
    padding: tl.tensor,
    tokens: tl.tensor,
    groups: tl.tensor,
    EXPERTS: tl.constexpr,
    PITCH: tl.constexpr,
    TOP_K: tl.constexpr,
    PAIRS: tl.constexpr,
    RENORMALISE: tl.constexpr,
    ALL_EXPERTS: tl.constexpr,
    RANKS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program, for at most `TOKENS` tokens."""
    token, expert = tl.arange(0, TOKENS)[:, None], tl.arange(0, ALL_EXPERTS)[None, :]
    rank = tl.arange(0, RANKS)[None, :]
    await_inputs(PDL)
    ids, weights, places = top_k(
        logits, padding, token, tokens, expert, rank, EXPERTS, PITCH, TOP_K, RENORMALISE
    )
    for first in range(0, groups * COLUMNS, 1024):
        at = first + tl.arange(0, 1024)
        tl.store(table + at, -1, at < groups * COLUMNS)
    store_routes(all_ids, all_weights, token, rank, ids, weights, token < tokens, TOP_K)
    chosen = (places >= 0).to(tl.int32)
    needed = tl.cdiv(tl.sum(chosen, 0), COLUMNS)
    first_group = tl.cumsum(needed, 0) - needed
    column = token if TOKENS <= COLUMNS else tl.cumsum(chosen, 0) - 1
    tl.debug_barrier()  # the table is cleared before it is filled
    if PAIRS > TOP_K:
        first_group += tl.cdiv(tokens, COLUMNS)
        tl.store(table + token, token * PAIRS + TOP_K, token < tokens)
    entry = expert << 16 | token * PAIRS + places
    tl.store(table + first_group[None, :] * COLUMNS + column, entry, places >= 0)


@triton.jit
def add_up(
    out: tl.tensor,
    parts: tl.tensor,
    all_ids: tl.tensor,
    all_weights: tl.tensor,
    logits: tl.tensor,
    EXPERTS: tl.constexpr,
    PITCH: tl.constexpr,
    TOP_K: tl.constexpr,
    PAIRS: tl.constexpr,
    HIDDEN: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`CHUNK` results of one token, summed over its experts in the order of their choice.

    Without `all_weights`, the parts have been weighted already.
    """
    token, at = tl.program_id(1), tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    await_inputs(PDL)
    total = tl.zeros([CHUNK], tl.float32)
    for rank in tl.static_range(PAIRS):
        if all_weights is None:
            weight = 1.0
        elif rank < TOP_K:
            weight = tl.load(all_weights + token * TOP_K + rank)
        else:
            weight = shared_weight(logits, token, EXPERTS, PITCH)
        total += weight * tl.load(parts + (token * PAIRS + rank) * HIDDEN + at)
    tl.store(out + token * HIDDEN + at, tl.where(tl.load(all_ids + token * TOP_K) >= 0, total, 0.0))


def most_groups(pairs: int, experts: int, columns: int) -> int:
    """How many rows of the table so many pairs of routed experts can need."""
    return min(pairs, experts + pairs // columns)


class Grouped:
    """For at most `tokens` tokens, a power of two. The first GEMM includes the activation, and writes `between`."""

    def __init__(
        self,
        router: Router,
        width: int,
        gemms: tuple[Gemm, Gemm],
        tokens: int,
        columns: int,
        between: torch.dtype = torch.float32,
    ) -> None:
        self._router, self._width, self._gemms = router, width, gemms
        self._most, self._columns, self._between = tokens, columns, between
        self._target = target_of(router.weight.device)

    def __call__(
        self, out: Tensor, ids: Tensor, weights: Tensor, x: Tensor, logits: Tensor, padding: Tensor | None
    ) -> None:
        router, tokens, columns, target = self._router, len(x), self._columns, self._target
        count, hidden = router.weight.shape
        shared_groups = (router.pairs - router.top_k) * triton.cdiv(tokens, columns)
        groups = shared_groups + most_groups(tokens * router.top_k, count, columns)
        table = ids.new_empty((groups, columns))
        between = weights.new_empty((tokens * router.pairs, self._width), dtype=self._between)
        parts = weights.new_empty((len(between), hidden))
        sizes, chunk = (count, logits.shape[1], router.top_k, router.pairs), math.gcd(hidden, 128)
        group[(1,)](
            *(table, ids, weights, logits, padding, tokens, groups, *sizes, router.renormalise),
            *(*router.rounded_up, self._most, columns, target.pdl),
            num_warps=min(self._most, 16),
            **target.options,
        )
        self._gemms[0](between, x, table, shared_groups)
        self._gemms[1](parts, between, table, shared_groups)
        add_up[hidden // chunk, tokens](
            out, parts, ids, weights, logits, *sizes, hidden, chunk, target.pdl, num_warps=1, **target.options
        )
