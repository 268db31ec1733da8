"""Rewrites the tables of the Hopper pipeline's plans from timings on this card. It takes a few minutes.

Each linear of a decoder layer in turn tries its candidates while the others keep their best so far. The tables
record the microseconds of the whole layer, with that linear on our GEMM and on stock's.
"""

import argparse
import itertools
import math
import multiprocessing
import statistics

import torch
from layer import LONE_MODELS, MODELS, Geometry, Layer, Lone, layers_of, time_layers
from matrices import Matrix, normal
from timing import describe_machine

from radiance_kernels import gate_mul_quant
from radiance_kernels.formats import FORMATS
from radiance_kernels.gemm.candidates import buckets, candidates
from radiance_kernels.gemm.plans import Row, Shape, Table

NEAR = 1.003  # A plan must be faster by this factor to beat an earlier, simpler one.


def try_out(form: str, shape: Shape, tokens: int) -> None:
    """Compile every candidate, and compare it with stock's kernel. A wrong result stops the run."""
    matrix = Matrix(form, *shape)
    inputs = gate_mul_quant(normal(tokens, shape[1]), None, **FORMATS[form].INPUT)
    expected = matrix.stock(*inputs)

    for row in candidates(matrix.ours.matrix, tokens):
        matrix.ours.use((row,))
        if not (matrix.ours(*inputs) - expected).float().norm() < 0.01 * expected.float().norm():
            raise ArithmeticError(f"{row.plan} gives a wrong result for {shape} at {tokens} tokens")
    del matrix, expected
    torch.cuda.empty_cache()


def time_bucket(layers: list[Layer], tokens: int) -> float:
    """Plans for up to eight tokens also serve a single request, so that time is averaged in."""
    counts = (1, tokens) if tokens <= 8 else (tokens,)
    return round(statistics.mean(time_layers(layers, count) for count in counts), 1)


def race(layers: list[Layer], at: int, entrants: list[Row]) -> Row:
    """Returns the winner for the linear `at` with its time, and leaves the layers on it."""

    def timed(row: Row) -> Row:
        for layer in layers:
            layer.matrices[at].ours.use((row,))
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
    for tokens in buckets(layers[0].matrices[0].ours.matrix):
        for at, shape in enumerate(shapes):  # start from the table
            for layer in layers:
                layer.matrices[at].ours.use((table.row_for(tokens, *shape),))
        for at, shape in enumerate(shapes):
            best = race(layers, at, candidates(layers[0].matrices[at].ours.matrix, tokens))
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
        for tokens in buckets(Matrix(form, 128, 128).ours.matrix)
    ]
    with multiprocessing.get_context("spawn").Pool(min(14, multiprocessing.cpu_count())) as pool:
        pool.starmap(try_out, jobs, chunksize=1)
    for model, form in itertools.product(given.models, given.formats):
        for geometry in geometries(form, model):
            tune(form, geometry).write(describe_machine())


if __name__ == "__main__":
    main()
