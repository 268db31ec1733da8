"""Which tiling the Hopper GEMM takes for a shape and a token count. Nothing is tuned at run time.

`h100.json`, which `benchmarks/mxfp4_tune.py` writes, holds a plan for each measured shape and token count,
with its time and that of vLLM's Humming kernel. Any other shape borrows from the nearest.
"""

import functools
import json
import math
from pathlib import Path
from typing import NamedTuple

from radiance_kernels.gemm.mxfp4.layout import TILE_DEPTH

TABLE = Path(__file__).with_name("h100.json")


class Plan(NamedTuple):
    tokens: int  # in a program
    groups: int  # of four warps, at most three
    depth: int  # columns of K in a stage
    stages: int
    slices: int = 1  # of K, among the warps of a group
    parts: int = 1  # of K, among programs

    @property
    def columns(self) -> int:
        """The width of the accumulator. wgmma's least is 8."""
        return self.tokens * self.slices

    def fitted(self, depth: int) -> "Plan":
        """A slice must hold whole tiles."""
        slices = math.gcd(self.slices, depth // TILE_DEPTH)
        return self._replace(slices=slices, tokens=max(self.tokens, 8 // slices))


# By N, K and tokens. These beat the table's inside a layer, since more weights arrive during earlier kernels.
_IN_A_LAYER = {
    (5120, 17408, 2): Plan(2, 1, 256, 6, slices=4),
    (5120, 17408, 4): Plan(4, 1, 256, 6, slices=4),
    (5120, 6144, 4): Plan(4, 2, 512, 4, slices=2),
    (5120, 6144, 8): Plan(8, 2, 512, 4, slices=2),
}


class Row(NamedTuple):
    """What serves up to `tokens`. The last row of a shape also serves all larger counts."""

    tokens: int
    plan: Plan
    expand: bool  # expanding the weights to FP8 first is faster than the plan
    ours_us: float
    humming_us: float


@functools.cache
def rows_for(rows: int, depth: int) -> tuple[Row, ...]:
    def distance(shape: tuple[int, int]) -> float:
        return math.hypot(math.log(shape[0] / rows), math.log(shape[1] / depth))

    table = _table()
    return tuple(row._replace(plan=row.plan.fitted(depth)) for row in table[min(table, key=distance)])


def row_for(tokens: int, rows: int, depth: int) -> Row:
    known = rows_for(rows, depth)
    return next((row for row in known if tokens <= row.tokens), known[-1])


def speed_up(rows: int, depth: int, most_tokens: int) -> float:
    """Humming's time over ours: the geometric mean over the measured counts up to `most_tokens`."""
    last = row_for(most_tokens, rows, depth).tokens
    logs = [math.log(row.humming_us / row.ours_us) for row in rows_for(rows, depth) if row.tokens <= last]
    return math.exp(sum(logs) / len(logs))


@functools.cache
def _table() -> dict[tuple[int, int], list[Row]]:
    table: dict[tuple[int, int], list[Row]] = {}
    for rows, depth, tokens, plan, *rest in json.loads(TABLE.read_text())["rows"]:
        chosen = _IN_A_LAYER.get((rows, depth, tokens), Plan(*plan))
        table.setdefault((rows, depth), []).append(Row(tokens, chosen, *rest))
    return table
