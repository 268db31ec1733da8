"""Which tiling the Hopper pipeline takes for a shape and a token count.

Each format has a table, which `benchmarks/tune.py` writes. It holds a plan for each measured shape and
token count, with its time and that of stock vLLM's kernel. Any other shape borrows from the nearest.
"""

import functools
import json
import math
from pathlib import Path
from typing import NamedTuple

Shape = tuple[int, int]  # N, K
TABLES_CARD = "NVIDIA H100 80GB HBM3"  # on which the tables were measured, in whole layers
PORTABLE_ROWS = 32  # of a group, in the portable kernel
_SLICE_DEPTH = 128


class Plan(NamedTuple):
    tokens: int  # in a program
    groups: int  # of four warps, at most three. The portable kernel has groups of `PORTABLE_ROWS`.
    depth: int  # columns of K in a stage
    stages: int
    slices: int = 1  # of K, among the warps of a group
    parts: int = 1  # of K, among programs

    @property
    def columns(self) -> int:
        """The width of the accumulator. wgmma's least is 8."""
        return self.tokens * self.slices

    @property
    def portable_warps(self) -> int:
        """With few tokens, a warp takes whole tiles of 16 rows, so that no weight is decoded twice."""
        return min(2 * self.groups, 4 if self.tokens <= 64 else 8)

    def fitted(self, depth: int) -> "Plan":
        """A slice must hold whole tiles."""
        slices = 1 if depth % _SLICE_DEPTH else math.gcd(self.slices, depth // _SLICE_DEPTH)
        return self._replace(slices=slices, tokens=max(self.tokens, 8 // slices))


class Row(NamedTuple):
    """The plan for up to `tokens`. The last row of a shape also covers all larger counts."""

    tokens: int
    plan: Plan
    expand: bool = False  # expanding the weights to FP8 or BF16 first is faster than the plan
    ours_us: float = 0.0  # Both are zero for a plan that has not been timed.
    stock_us: float = 0.0


class Table:
    def __init__(self, file: Path) -> None:
        self.file = file
        self.rows_for = functools.cache(self._rows_for)

    @functools.cached_property
    def shapes(self) -> dict[Shape, list[Row]]:
        shapes: dict[Shape, list[Row]] = {}
        for rows, depth, tokens, plan, *rest in json.loads(self.file.read_text())["rows"]:
            shapes.setdefault((rows, depth), []).append(Row(tokens, Plan(*plan), *rest))
        return shapes

    def _rows_for(self, rows: int, depth: int) -> tuple[Row, ...]:
        def distance(shape: Shape) -> float:
            return math.hypot(math.log(shape[0] / rows), math.log(shape[1] / depth))

        nearest = self.shapes[min(self.shapes, key=distance)]
        return tuple(row._replace(plan=row.plan.fitted(depth)) for row in nearest)

    def row_for(self, tokens: int, rows: int, depth: int) -> Row:
        known = self.rows_for(rows, depth)
        return next((row for row in known if tokens <= row.tokens), known[-1])

    def speed_up(self, rows: int, depth: int, most_tokens: int) -> float:
        """Stock's time over ours: the geometric mean over the measured counts up to `most_tokens`."""
        last = self.row_for(most_tokens, rows, depth).tokens
        logs = [
            math.log(row.stock_us / row.ours_us) for row in self.rows_for(rows, depth) if row.tokens <= last
        ]
        return math.exp(sum(logs) / len(logs))

    def write(self, machine: str) -> None:
        head = {"machine": machine, "columns": ["rows", "depth", "tokens", Plan._fields, *Row._fields[2:]]}
        lines = [json.dumps([*shape, *row]) for shape, rows in self.shapes.items() for row in rows]
        self.file.write_text(json.dumps(head)[:-1] + ', "rows": [\n' + ",\n".join(lines) + "\n]}\n")
