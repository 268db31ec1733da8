"""The experts for a few tokens. One program chooses and groups them all, two GEMMs follow, and then the sum."""

import math

import triton
import triton.language as tl
from torch import Tensor

from radiance_kernels.common.launch import await_inputs, target_of
from radiance_kernels.gemm.grouped.table import PAIR_BITS, Gemms, Table
from radiance_kernels.moe.routing import is_held, shared_weight, store_routes, top_k
from radiance_kernels.moe.weights import Routing


@triton.jit(do_not_specialize=["tokens", "groups"])
def group(
    table: tl.tensor,
    all_ids: tl.tensor,
    all_weights: tl.tensor,
    logits: tl.tensor,
    padding: tl.tensor,
    tokens: tl.tensor,
    groups: tl.tensor,
    R: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program, for at most `TOKENS` tokens."""
    token, expert = tl.arange(0, TOKENS)[:, None], tl.arange(0, R.all_experts)[None, :]
    rank = tl.arange(0, R.ranks)[None, :]
    await_inputs(PDL)
    ids, weights, places = top_k(logits, padding, token, tokens, expert, rank, R)
    for first in range(0, groups * COLUMNS, 1024):
        at = first + tl.arange(0, 1024)
        tl.store(table + at, -1, at < groups * COLUMNS)
    store_routes(all_ids, all_weights, token, rank, ids, weights, token < tokens, R)
    if R.count is not None:
        places = tl.where(is_held(expert, R), places, -1)
    chosen = (places >= 0).to(tl.int32)
    needed = tl.cdiv(tl.sum(chosen, 0), COLUMNS)
    first_group = tl.cumsum(needed, 0) - needed
    column = token if TOKENS <= COLUMNS else tl.cumsum(chosen, 0) - 1
    tl.debug_barrier()  # the table is cleared before it is filled
    if R.pairs > R.top_k:
        first_group += tl.cdiv(tokens, COLUMNS)
        tl.store(table + token, token * R.pairs + R.top_k, token < tokens)
    entry = expert - R.first << PAIR_BITS | token * R.pairs + places
    tl.store(table + first_group[None, :] * COLUMNS + column, entry, places >= 0)


@triton.jit
def add_up(
    out: tl.tensor,
    parts: tl.tensor,
    all_ids: tl.tensor,
    all_weights: tl.tensor,
    logits: tl.tensor,
    R: tl.constexpr,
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
    for rank in tl.static_range(tl.constexpr(R.pairs)):
        if all_weights is None:
            weight = 1.0
        elif rank < R.top_k:
            weight = tl.load(all_weights + token * R.top_k + rank)
        else:
            weight = shared_weight(logits, token, R)
        part = parts + (token * R.pairs + rank) * HIDDEN + at
        if R.count is not None and rank < R.top_k:  # nothing has written the part of another rank's expert
            total += weight * tl.load(part, is_held(tl.load(all_ids + token * R.top_k + rank), R), 0.0).to(
                tl.float32
            )
        else:
            total += weight * tl.load(part).to(tl.float32)
    tl.store(out + token * HIDDEN + at, tl.where(tl.load(all_ids + token * R.top_k) >= 0, total, 0.0))


class Grouped:
    """For at most `tokens` tokens, a power of two."""

    def __init__(self, routing: Routing, gemms: Gemms, tokens: int) -> None:
        self._routing, self._gemms, self._most = routing, gemms, tokens

    def __call__(
        self, out: Tensor, ids: Tensor, weights: Tensor, x: Tensor, logits: Tensor, padding: Tensor | None
    ) -> None:
        routing, (tokens, hidden), gemms, target = self._routing, x.shape, self._gemms, target_of(x.device)
        shared_groups, groups = routing.groups(tokens, gemms.columns)
        table = Table(ids.new_empty((groups, gemms.columns)), shared_groups)
        between = weights.new_empty((tokens * routing.pairs, gemms.width), dtype=gemms.between)
        parts, chunk = weights.new_empty((len(between), hidden)), math.gcd(hidden, 128)
        options = {"R": routing, "PDL": target.pdl, **target.options}
        tile = {"TOKENS": self._most, "COLUMNS": gemms.columns, "num_warps": min(self._most, 16)}
        group[(1,)](table.entries, ids, weights, logits, padding, tokens, groups, **tile, **options)
        gemms.gate_up(between, x, table)
        gemms.down(parts, between, table)
        add_up[hidden // chunk, tokens](
            out, parts, ids, weights, logits, HIDDEN=hidden, CHUNK=chunk, num_warps=1, **options
        )
