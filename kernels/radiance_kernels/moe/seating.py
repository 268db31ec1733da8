"""The experts for any number of tokens. Each token chooses for itself, and each expert then collects its tokens."""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from radiance_kernels.common.launch import await_inputs, target_of
from radiance_kernels.gemm.grouped.table import PAIR_BITS, Gemms, Table
from radiance_kernels.moe.grouping import add_up
from radiance_kernels.moe.routing import shared_weight, store_routes, top_k
from radiance_kernels.moe.weights import Routing
from radiance_kernels.producers.add_rms import Terms
from radiance_kernels.producers.quantise import GROUP_SIZE, empty_quantised, store_per_group

_TOGETHER = 8192  # tokens. Larger steps go in turns, which bounds the memory for the experts' results.
_GROUP = tl.constexpr(GROUP_SIZE)
_CLEARED = tl.constexpr(256)  # entries of the table at a time

Finish = Callable[[Tensor, Terms], None]  # writes the sum of the terms


@triton.jit
def _pitch(tokens: tl.tensor) -> tl.tensor:
    return tl.cdiv(tokens, 16) * 16


@triton.jit(do_not_specialize=["entries"])
def choose(
    by_rank: tl.tensor,
    pair_weights: tl.tensor,
    table: tl.tensor,
    entries: tl.tensor,
    all_ids: tl.tensor,
    all_weights: tl.tensor,
    logits: tl.tensor,
    padding: tl.tensor,
    quantised: tl.tuple,
    x: tl.tensor,
    arrived: tl.tuple,
    R: tl.constexpr,
    HIDDEN: tl.constexpr,
    CHUNK: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A token's first program chooses its experts, or without `logits` reads them. Any others quantise it.

    Tokens that have `arrived` in FP8 come as codes, scales and the scales' strides, and `x` is then an output.
    """
    token, tokens, part = tl.program_id(0), tl.num_programs(0), tl.program_id(1) - 1
    await_inputs(PDL)
    if part < 0:
        row, rank = token + tl.zeros([1, 1], tl.int32), tl.arange(0, R.ranks)[None, :]
        if logits is None:
            ids = tl.load(all_ids + row * R.top_k + rank, rank < R.top_k)
            weights = tl.load(all_weights + row * R.top_k + rank, rank < R.top_k)
        else:
            ids, weights, _ = top_k(
                logits, padding, row, tokens, tl.arange(0, R.all_experts)[None, :], rank, R
            )
            store_routes(all_ids, all_weights, row, rank, ids, weights, row >= 0, R)
        tl.store(by_rank + rank * _pitch(tokens) + row, ids, rank < R.top_k)
        tl.store(pair_weights + row * R.pairs + rank, weights, rank < R.top_k)
        if R.pairs > R.top_k:
            tl.store(pair_weights + token * R.pairs + R.top_k, shared_weight(logits, token, R))
        for first in range(token * _CLEARED, entries, tokens * _CLEARED):
            at = first + tl.arange(0, _CLEARED)
            tl.store(table + at, -1, at < entries)
    elif quantised is not None or arrived is not None:
        column = part * CHUNK + tl.arange(0, CHUNK)
        if arrived is None:
            values = tl.load(x + token * HIDDEN + column).to(tl.float32)
        else:
            values = tl.load(arrived[0] + token * HIDDEN + column).to(tl.float32)
            values *= tl.load(arrived[1] + token * arrived[2] + column // _GROUP * arrived[3])
        if quantised is None:
            tl.store(x + token * HIDDEN + column, values)
        else:
            store_per_group(
                quantised[0], quantised[1], token, part * CHUNK, (values,), HIDDEN, _GROUP, 0, PTX
            )


@triton.jit
def _find(
    by_rank: tl.tensor, token: tl.tensor, tokens: tl.tensor, skipped: tl.tensor, R: tl.constexpr
) -> tl.tuple:
    """How often each token chose this program's expert, and the rank of that choice after `skipped` earlier ones."""
    counts, ranks = 0 * token, 0 * token
    for rank in tl.static_range(tl.constexpr(R.top_k)):
        expert = tl.load(by_rank + rank * _pitch(tokens) + token, token < _pitch(tokens))
        ranks = tl.where(counts == skipped, rank, ranks)
        counts += (expert == tl.program_id(0) + R.first).to(tl.int32)
    return tl.where(token < tokens, counts, 0), ranks


@triton.jit(do_not_specialize=["tokens", "shared_groups"])
def seat(
    table: tl.tensor,
    last: tl.tensor,
    by_rank: tl.tensor,
    tokens: tl.tensor,
    shared_groups: tl.tensor,
    R: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """An expert claims its groups and fills them. Their order may vary, and no result depends on it."""
    expert, lane = tl.program_id(0), tl.arange(0, BLOCK)
    await_inputs(PDL)
    if expert == R.held:
        for first in range(0, tokens, BLOCK):
            tl.store(table + first + lane, (first + lane) * R.pairs + R.top_k, first + lane < tokens)
    else:
        found = 0 * lane
        for first in range(0, tokens, BLOCK):
            found += _find(by_rank, first + lane, tokens, 0, R)[0]
        needed = tl.cdiv(tl.sum(found), COLUMNS)
        if needed > 0:
            start = (shared_groups + 1 + tl.atomic_add(last, needed, sem="relaxed")) * COLUMNS
            for first in range(0, tokens, BLOCK):
                token = first + lane
                counts, ranks = _find(by_rank, token, tokens, 0, R)
                places = table + start + tl.cumsum(counts, 0) - counts
                tl.store(places, expert << PAIR_BITS | token * R.pairs + ranks, counts > 0)
                for again in range(1, tl.max(counts)):  # only another router can name an expert twice
                    ranks = _find(by_rank, token, tokens, again, R)[1]
                    tl.store(places + again, expert << PAIR_BITS | token * R.pairs + ranks, counts > again)
                start += tl.sum(counts)


class Seated:
    """Takes any number of tokens, and suits up to `tokens`."""

    def __init__(self, routing: Routing, gemms: Gemms, tokens: float) -> None:
        self._routing, self._gemms = routing, gemms
        self._block = 256 if tokens <= 256 else 1024

    def __call__(
        self,
        out: Tensor,
        ids: Tensor,
        weights: Tensor,
        x: Tensor,
        logits: Tensor | None = None,
        padding: Tensor | None = None,
        finish: Finish | None = None,
        scale: Tensor | None = None,
    ) -> None:
        """Without `logits`, `ids` and `weights` are inputs. A step that is split into turns does not call `finish`.

        With a `scale` for each 128 columns, `x` is FP8.
        """
        most_pairs = min(1 << PAIR_BITS.value, 2**31 // max(x.shape[1], self._gemms.width))
        turns = triton.cdiv(len(x), min(_TOGETHER, most_pairs // self._routing.pairs // 16 * 16))
        if turns == 1:
            self._run(out, ids, weights, x, logits, padding, scale, finish)
            return
        together = triton.cdiv(len(x), 16 * turns) * 16
        for first in range(0, len(x), together):
            whole = out, ids, weights, x, logits, padding, scale
            some: list[Any] = [each if each is None else each[first : first + together] for each in whole]
            self._run(*some)

    def _run(
        self,
        out: Tensor,
        ids: Tensor,
        weights: Tensor,
        x: Tensor,
        logits: Tensor | None,
        padding: Tensor | None,
        scale: Tensor | None,
        finish: Finish | None = None,
    ) -> None:
        routing, (tokens, hidden), columns = self._routing, x.shape, self._gemms.columns
        target, pairs = target_of(x.device), tokens * routing.pairs
        shared_groups, groups = routing.groups(tokens, columns)
        cells, pair_weights = ids.new_empty(groups * columns + 1), weights.new_empty(pairs)
        table = Table(cells[:-1].view(groups, columns), shared_groups, cells[-1:])
        by_rank = ids.new_empty((routing.top_k, triton.cdiv(tokens, 16) * 16), dtype=torch.int16)
        between: Any = None
        arrived, x = (None, x) if scale is None else ((x, scale, *scale.stride()), torch.empty_like(out))
        if self._gemms.between == torch.float8_e4m3fn:
            quantised = empty_quantised(x, tokens, hidden, GROUP_SIZE)
            between = empty_quantised(x, pairs, self._gemms.width, GROUP_SIZE)
        else:
            quantised, between = None, x.new_empty((pairs, self._gemms.width), dtype=self._gemms.between)
        parts, chunk = x.new_empty((pairs, hidden)), math.gcd(hidden, 1024)
        options = {"R": routing, "PDL": target.pdl, **target.options}
        in_chunks = {"HIDDEN": hidden, "CHUNK": chunk, **options}

        written = by_rank, pair_weights, cells, len(cells), ids, weights
        choose[tokens, 1 + bool(quantised or arrived) * hidden // chunk](
            *written, logits, padding, quantised, x, arrived, PTX=target.ptx, num_warps=1, **in_chunks
        )
        tile = {"COLUMNS": columns, "BLOCK": self._block, "num_warps": min(self._block // 64, 8)}
        seat[(routing.held + bool(shared_groups),)](
            cells, table.last, by_rank, tokens, shared_groups, **tile, **options
        )
        self._gemms.gate_up(between, quantised or x, table)
        # An expert's result may pass float16's range until the router's weight has brought it back.
        self._gemms.down(parts, between, table, pair_weights)
        if finish is None:
            add_up[hidden // chunk, tokens](out, parts, ids, None, None, **in_chunks)
        else:
            finish(out, Terms(parts.view(tokens, -1, hidden), ids))
