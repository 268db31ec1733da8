"""The experts of a single token on Hopper, in two Gluon launches, with 16-bit activations.

One token spends as long between launches as in them. So every warp makes the router's choice for itself, and
`down` adds up the experts' results. It fetches its weights while `gate_up` still runs, which is safe because
`gate_up` lets it start only after waiting for the logits.

A tile of weights is [rows, lanes, the values that one thread holds].
"""

import math
from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from radiance_kernels.gemm.grouped.stack import gate_up_rows, scale_index
from radiance_kernels.gemm.pipeline import await_inputs, barrier
from radiance_kernels.moe.routing import shared_weight, store_routes, top_k
from radiance_kernels.moe.weights import Experts, Router


class Tile(NamedTuple):
    expert_bytes: int  # about this many for a program, from each matrix that it reads
    vector_bytes: int  # in one load of a thread
    warps: int
    along: int  # of those warps share a row
    registers: int | None = None  # a cap, so that all programs fit on the card at once

    @property
    def options(self) -> dict[str, object]:
        return {"num_warps": self.warps, "maxnreg": self.registers, "launch_pdl": True}


class Plan(NamedTuple):
    gate_up: Tile = Tile(8192, 16, 4, 4, 56)
    down: Tile = Tile(4096, 8, 4, 2)


@gluon.jit
def _choose(logits: gl.tensor, padding: gl.tensor, token: gl.tensor, ROUTER: gl.constexpr) -> gl.tuple:
    EACH_WARP: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [gl.num_warps(), 1], [1, 0])
    expert = gl.arange(0, ROUTER.all_experts, gl.SliceLayout(0, EACH_WARP))[None, :]
    rank = gl.arange(0, ROUTER.ranks, gl.SliceLayout(0, EACH_WARP))[None, :]
    column = gl.full([1, 1], token, gl.int32, EACH_WARP)
    ids, weights, _ = top_k(logits, padding, column, token + 1, expert, rank, ROUTER)
    return rank, ids, weights


@gluon.jit
def _pick(by_rank: gl.tensor, wanted: gl.tensor) -> gl.tensor:
    return gl.sum(gl.sum(gl.where(wanted, by_rank, 0), 1), 0)


@gluon.jit
def _columns(LAYOUT: gl.constexpr) -> gl.tuple:
    """Each lane's first column, and all columns of a chunk."""
    VECTOR: gl.constexpr = LAYOUT.size_per_thread[2]
    lane = gl.arange(0, 32 * LAYOUT.warps_per_cta[1], gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :]
    held = gl.arange(0, VECTOR, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
    return lane * VECTOR, (lane * VECTOR)[:, :, None] + held


@gluon.jit
def _fetch(
    weight: gl.tensor,
    scale: gl.tensor,
    first_row: gl.tensor,
    ROWS: gl.constexpr,
    DEPTH: gl.constexpr,
    SCALE_ROWS: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> gl.tuple:
    """Whole rows, as chunks with their scales."""
    lanes, columns = _columns(LAYOUT)
    line = gl.arange(0, ROWS, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None]
    weight += first_row.to(gl.int64) * DEPTH + line[:, :, None] * DEPTH + columns
    chunks: gl.tuple = ()
    for first in gl.static_range(0, DEPTH, columns.shape[1] * columns.shape[2]):
        factor = gl.to_tensor(1.0)
        if SCALE_ROWS:
            row = first_row + line if SCALE_ROWS == 1 else first_row
            factor = gl.load(scale + scale_index(row, first + lanes, DEPTH, SCALE_ROWS))
        chunks += ((gl.load(weight + first, eviction_policy="evict_first"), factor),)
    return chunks


@gluon.jit
def _read(x: gl.tensor, DEPTH: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    _, columns = _columns(LAYOUT)
    chunks: gl.tuple = ()
    for first in gl.static_range(0, DEPTH, columns.shape[1] * columns.shape[2]):
        chunks += (gl.load(x + first + columns),)
    return chunks


@gluon.jit
def _multiply(total: gl.tensor, chunks: gl.tuple, values: gl.tuple, weight: gl.tensor) -> gl.tensor:
    """Adds to each lane's sum for each row."""
    for i in gl.static_range(len(chunks)):
        total += gl.sum(chunks[i][0].to(gl.float32) * values[i].to(gl.float32), 2) * (chunks[i][1] * weight)
    return total


@gluon.jit
def gate_up(
    hidden: gl.tensor,
    x: gl.tensor,
    logits: gl.tensor,
    routed: gl.tuple,
    shared: gl.tuple,
    ROUTER: gl.constexpr,
    HIDDEN: gl.constexpr,
    WIDTH: gl.constexpr,
    SCALE_ROWS: gl.constexpr,
    INTERLEAVE: gl.constexpr,
    ROWS: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> None:
    """`ROWS` activations of one expert."""
    first, place, token = gl.program_id(0) * ROWS, gl.program_id(1), gl.program_id(2)
    is_shared = place == ROUTER.top_k
    await_inputs()
    values = _read(x + token * HIDDEN, HIDDEN, LAYOUT)
    rank, ids, _ = _choose(logits, None, token, ROUTER)
    expert = gl.where(is_shared, 0, _pick(ids, rank == place))
    weight, scale = gl.multiple_of(gl.where(is_shared, shared[0], routed[0]), 16), routed[2]
    if SCALE_ROWS:
        scale = gl.where(is_shared, shared[2], routed[2])
    of_gate, of_up = gate_up_rows(first, is_shared, WIDTH, INTERLEAVE)
    gates = _fetch(weight, scale, expert * 2 * WIDTH + of_gate, ROWS, HIDDEN, SCALE_ROWS, LAYOUT)
    ups = _fetch(weight, scale, expert * 2 * WIDTH + of_up, ROWS, HIDDEN, SCALE_ROWS, LAYOUT)
    barrier()  # or ptxas delays some loads until others have arrived
    zeros = gl.zeros([ROWS, values[0].shape[1]], gl.float32, gl.SliceLayout(2, LAYOUT))
    gate, up = gl.sum(_multiply(zeros, gates, values, 1.0), 1), gl.sum(_multiply(zeros, ups, values, 1.0), 1)
    at = (token * ROUTER.pairs + place) * WIDTH + first + gl.arange(0, ROWS, gate.type.layout)
    gl.store(hidden + at, gate / (1.0 + gl.exp(-gate)) * up)


@gluon.jit
def down(
    out: gl.tensor,
    all_ids: gl.tensor,
    all_weights: gl.tensor,
    hidden: gl.tensor,
    logits: gl.tensor,
    padding: gl.tensor,
    routed: gl.tuple,
    shared: gl.tuple,
    ROUTER: gl.constexpr,
    HIDDEN: gl.constexpr,
    WIDTH: gl.constexpr,
    SCALE_ROWS: gl.constexpr,
    ROWS: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> None:
    """`ROWS` results, summed over the experts in the order of their choice."""
    TOP_K: gl.constexpr = ROUTER.top_k
    PAIRS: gl.constexpr = ROUTER.pairs
    first, token = gl.program_id(0) * ROWS, gl.program_id(1)
    rank, ids, weights = _choose(logits, padding, token, ROUTER)
    fetched: gl.tuple = ()
    factors: gl.tuple = ()
    for place in gl.static_range(TOP_K):
        row = gl.maximum(_pick(ids, rank == place), 0) * HIDDEN + first
        fetched += (_fetch(routed[1], routed[3], row, ROWS, WIDTH, SCALE_ROWS, LAYOUT),)
        factors += (_pick(weights, rank == place),)
    if PAIRS > TOP_K:
        fetched += (_fetch(shared[1], shared[3], first, ROWS, WIDTH, SCALE_ROWS, LAYOUT),)
        factors += (shared_weight(logits, token, ROUTER),)
    await_inputs()

    values: gl.tuple = ()
    for place in gl.static_range(PAIRS):
        values += (_read(hidden + (token * PAIRS + place) * WIDTH, WIDTH, LAYOUT),)
    barrier()
    total = gl.zeros([ROWS, values[0][0].shape[1]], gl.float32, gl.SliceLayout(2, LAYOUT))
    for place in gl.static_range(PAIRS):
        total = _multiply(total, fetched[place], values[place], factors[place])
    result = gl.where(_pick(ids, rank == 0) >= 0, gl.sum(total, 1), 0.0)
    gl.store(
        out + token * HIDDEN + first + gl.arange(0, ROWS, result.type.layout), result.to(out.dtype.element_ty)
    )
    store_routes(all_ids, all_weights, token, rank, ids, weights, gl.program_id(0) == 0, ROUTER)


def _fit(tile: Tile, count: int, depth: int, size: int) -> tuple[int, gl.BlockedLayout]:
    """The nearest rows and layout that divide a matrix, so that no load needs a mask."""
    vector = math.gcd(depth // 32, max(1, tile.vector_bytes // size))
    along = math.gcd(depth // 32 // vector, tile.along)
    rows = max(triton.next_power_of_2(tile.expert_bytes // (2 * depth * size) + 1), tile.warps // along)
    return math.gcd(count, rows, 32), gl.BlockedLayout(
        [1, 1, vector], [1, 32, 1], [tile.warps // along, along, 1], [2, 1, 0]
    )


class Single:
    def __init__(self, router: Router, routed: Experts, shared: Experts | None, plan: Plan) -> None:
        (_, hidden, width), size, routing = routed.down.shape, routed.down.element_size(), router.sizes
        both = tuple(routed[:4]), tuple((shared or routed)[:4])
        self._common = *both, routing, hidden, width, routed.scale_rows
        self._first = routed.interleave, *_fit(plan.gate_up, width, hidden, size)
        self._second = _fit(plan.down, hidden, width, size)
        self._plan, self._pairs, self._width = plan, routing.pairs, width

    def __call__(
        self, out: Tensor, ids: Tensor, weights: Tensor, x: Tensor, logits: Tensor, padding: Tensor | None
    ) -> None:
        tokens, hidden = x.shape
        between = x.new_empty((tokens * self._pairs, self._width), dtype=torch.float32)
        gate_up[self._width // self._first[1], self._pairs, tokens](
            between, x, logits, *self._common, *self._first, **self._plan.gate_up.options
        )
        down[hidden // self._second[0], tokens](
            *(out, ids, weights, between, logits, padding, *self._common, *self._second),
            **self._plan.down.options,
        )
