"""Rewrites the tables of the Hopper pipeline's plans from timings on this card. It takes a few minutes.

Each linear of a decoder layer in turn tries its candidates while the others keep their best so far. The tables
record the microseconds of the whole layer, with that linear on our GEMM and on stock's.
"""

import argparse
import itertools
import math
import multiprocessing
import statistics
from collections.abc import Iterator

import torch
from layer import LONE_MODELS, MODELS, Geometry, Layer, Lone, layers_of, time_layers
from matrices import Matrix, normal
from timing import describe_machine

from radiance_kernels import gate_mul_quant
from radiance_kernels.formats import FORMATS
from radiance_kernels.gemm.matrix import Stored
from radiance_kernels.gemm.plans import Plan, Row, Shape, Table

STORED_BUCKETS = 8, 16, 32, 64
BUCKETS = 4, 8, 16, 32, 64, 128, 256, 384, 512, 768, 1024, 2048, 4096
SHARED_BYTES, MULTIPROCESSORS = 227 * 1024, 132
NEAR = 1.003  # a plan must gain this much on the one before it, which is simpler
# groups, depth, stages
FEW = ((1, 256, 3), (1, 256, 5), (1, 256, 8), (1, 512, 2), (1, 512, 4), (2, 256, 4), (2, 256, 7), (3, 256, 5))
MANY = (
    (1, 256, 3),
    (2, 128, 4),
    (2, 128, 5),
    (2, 256, 3),
    (2, 256, 4),
    (3, 128, 6),
    (3, 256, 3),
    (3, 256, 5),
)
# With 16-bit activations: groups, depth, and the KiB of the ring, which decide how many programs share an SM.
WIDE_FEW = {
    4: ((1, 128, 52), (1, 256, 54), (1, 256, 72), (1, 256, 104), (1, 512, 104), (2, 256, 104), (3, 256, 200)),
    12: ((1, 128, 54), (1, 128, 70), (1, 128, 104), (1, 128, 200), (2, 128, 104), (2, 128, 200)),
}
_BOTH = (1, 128, 70), (1, 128, 104), (2, 128, 104), (2, 128, 220), (3, 128, 210)
WIDE_MANY = {4: (*_BOTH, (2, 256, 220)), 12: (*_BOTH, (2, 64, 220), (3, 64, 210))}


def with_parts(plan: Plan, programs: int, depth: int) -> Iterator[Plan]:
    """The splits of K that fill the card once or twice."""
    counts = {min(waves * MULTIPROCESSORS // programs, depth // 1024, 8) for waves in (1, 2)}
    return (plan._replace(parts=parts) for parts in sorted(counts) if parts > 1)


def fp8_candidates(tokens: int, shape: Shape) -> Iterator[Plan]:
    """Rings that leave room on an SM for four, three, two or one program."""
    plans = [Plan(tokens, 1, 256, kb * 1024 // ((64 + tokens) * 256)) for kb in (52, 72, 100, 150, 200)]
    plans = [plan for plan in dict.fromkeys(plans) if plan.stages >= 2]
    yield from plans
    for plan in plans[-3::2]:
        yield from with_parts(plan, shape[0] // 64, shape[1])


def decoded_candidates(tokens: int, shape: Shape) -> Iterator[Plan]:
    """For four bits that are decoded to FP8."""
    if tokens <= 32:
        tiles = [(max(tokens, 8 // slices), slices) for slices in (1, 2, 4)]
    else:
        tiles = [(size, 1) for size in (32, 64, 128, 256) if tokens / 16 <= size < 2 * tokens or size == 128]
        tiles += [(32, 2)] * (tokens == 64)
    for size, slices in tiles:
        for groups, depth, stages in FEW if size <= 32 else MANY:
            plan = Plan(size, groups, depth, stages, slices).fitted(shape[1])
            shared = stages * depth * (plan.columns + 33 * groups) + groups * 8192
            if shared <= SHARED_BYTES and (plan.columns < 256 or groups == 2):
                yield plan
                if tokens >= 16 and slices == 1:
                    yield from with_parts(plan, -(-tokens // size) * -(-shape[0] // (64 * groups)), shape[1])


def wide_candidates(bits: int, tokens: int, shape: Shape) -> Iterator[Plan]:
    """A group decodes and multiplies in turns, so an SM needs several."""
    if tokens <= 32:
        tiles = [(max(tokens, 8 // slices), slices) for slices in (1, 2, 4) if tokens * slices <= 32]
    else:
        tiles = [(size, 1) for size in (64, 128, 256) if min(tokens / 8, 128) <= size < 2 * tokens]
    for size, slices in tiles:
        for groups, depth, kb in (WIDE_FEW if size <= 32 else WIDE_MANY)[bits]:
            stages = kb * 1024 // (depth * (2 * size * slices + (8 * bits + 4 * (bits == 4)) * groups))
            plan = Plan(size, groups, depth, stages, slices).fitted(shape[1])
            suits = (size < 256 or groups == 2) and (size < 128 or groups > 1)
            if suits and stages >= 2 + (size < 256):
                yield plan
                if tokens >= 8 and slices == 1:
                    yield from with_parts(plan, -(-tokens // size) * -(-shape[0] // (64 * groups)), shape[1])


def plain_candidates(tokens: int, shape: Shape) -> Iterator[Plan]:
    """Rings that leave room on an SM for three, two or one program."""
    for groups, kb in (1, 70), (1, 104), (2, 104), (1, 200):
        plan = Plan(tokens, groups, 128, kb * 4 // (64 * groups + tokens))
        if plan.stages >= 2:
            yield plan
            yield from with_parts(plan, -(-shape[0] // (64 * groups)), 2 * shape[1])


def buckets(form: str) -> list[int]:
    kind = FORMATS[form]
    if kind.MOST_TOKENS:
        return list(STORED_BUCKETS)
    return sorted(BUCKETS if "plain" in kind.INPUT else (2, 192, *BUCKETS))


def candidates(form: str, tokens: int, shape: Shape) -> list[Row]:
    """They depend on the activations' type, and on whether the weights are decoded."""
    kind = FORMATS[form]
    if issubclass(kind, Stored):
        found = (plain_candidates if "plain" in kind.INPUT else fp8_candidates)(tokens, shape)
    else:
        found = (
            wide_candidates(kind.BITS, tokens, shape)
            if "plain" in kind.INPUT
            else decoded_candidates(tokens, shape)
        )
    plans = list(dict.fromkeys(found))
    expanded = [Row(tokens, plans[0], True, 0, 0)] * (kind.EXPANDS and tokens >= 512)
    return [Row(tokens, plan, False, 0, 0) for plan in plans] + expanded


def try_out(form: str, shape: Shape, tokens: int) -> None:
    """Compile every candidate, and compare it with stock's kernel. A wrong result stops the run."""
    matrix = Matrix(form, *shape)
    inputs = gate_mul_quant(normal(tokens, shape[1]), None, **FORMATS[form].INPUT)
    expected = matrix.stock(*inputs)

    for row in candidates(form, tokens, shape):
        matrix.ours.use_pipeline((row,))
        if not (matrix.ours(*inputs) - expected).float().norm() < 0.01 * expected.float().norm():
            raise ArithmeticError(f"{row.plan} gives a wrong result for {shape} at {tokens} tokens")
    del matrix, expected
    torch.cuda.empty_cache()


def time_bucket(layers: list[Layer], tokens: int) -> float:
    """The plans for up to eight tokens also serve a single request, which counts as much."""
    counts = (1, tokens) if tokens <= 8 else (tokens,)
    return round(statistics.mean(time_layers(layers, count) for count in counts), 1)


def race(layers: list[Layer], at: int, entrants: list[Row]) -> Row:
    """Returns the winner for the linear `at` with its time, and leaves the layers on it."""

    def timed(row: Row) -> Row:
        for layer in layers:
            layer.matrices[at].ours.use_pipeline((row,))
        return row._replace(ours_us=time_bucket(layers, row.tokens))

    best = entrants[0]._replace(ours_us=math.inf)
    for row in map(timed, entrants):
        best = row if row.ours_us * NEAR < best.ours_us else best
    return timed(best)


def geometries(form: str, model: str) -> list[Geometry | Lone]:
    """Plain 16-bit weights run on our GEMM only in heads and drafters."""
    return [Lone(*shape) for shape in LONE_MODELS.get(model, ())] if form == "plain" else [MODELS[model]]


def tune(form: str, geometry: Geometry | Lone) -> Table:
    layers, shapes = layers_of(form, geometry), geometry.shapes
    table, found = FORMATS[form].PLANS, {shape: list[Row]() for shape in shapes}
    for tokens in buckets(form):
        for at, shape in enumerate(shapes):  # start from the table
            for layer in layers:
                layer.matrices[at].ours.use_pipeline((table.row_for(tokens, *shape),))
        for at, shape in enumerate(shapes):
            best = race(layers, at, candidates(form, tokens, shape))
            for layer in layers:
                layer.gemms[at] = layer.matrices[at].stock
            found[shape].append(best._replace(stock_us=time_bucket(layers, tokens)))
            for layer in layers:
                layer.gemms[at] = layer.matrices[at].ours
            print(form, shape, found[shape][-1], flush=True)
    table.shapes.update(found)
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    given = parser.parse_args()
    jobs = [
        (form, shape, tokens)
        for form, model in itertools.product(given.formats, given.models)
        for geometry in geometries(form, model)
        for shape in geometry.shapes
        for tokens in buckets(form)
    ]
    with multiprocessing.get_context("spawn").Pool(min(14, multiprocessing.cpu_count())) as pool:
        pool.starmap(try_out, jobs, chunksize=1)
    for model, form in itertools.product(given.models, given.formats):
        for geometry in geometries(form, model):
            tune(form, geometry).write(describe_machine())


if __name__ == "__main__":
    main()
