"""Rewrites the table of the Hopper GEMM's plans from timings on this card. It takes a few minutes.

python benchmarks/mxfp4_tune.py
"""

import functools
import json
import math
import multiprocessing
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import torch
from mxfp4_gemm import SHAPES, Shape, activations, copies_of, error, humming, random_weights, time_linears
from timing import describe_machine
from torch import Tensor

from radiance_kernels import gate_mul_quant
from radiance_kernels.gemm import mxfp4
from radiance_kernels.gemm.mxfp4 import expanded, hopper
from radiance_kernels.gemm.mxfp4.plans import TABLE, Plan, Row

TUNED = (*SHAPES["27B"], (96, 5120))  # the narrow one is in_proj_ba, where it is not merged
TOKENS = (2, 4, 8, 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096)
SHARED_BYTES, MULTIPROCESSORS = 227 * 1024, 132
FINALISTS = 5
NEAR = 1.02  # a plan this close to the fastest may serve, if that saves compiling another kernel
Times = dict[Plan | None, float]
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


def candidates(tokens: int, shape: Shape) -> Iterator[Plan]:
    if tokens <= 32:
        tiles = [(max(tokens, 8 // slices), slices) for slices in (1, 2, 4)]
    else:
        tiles = [(size, 1) for size in (32, 64, 128, 256) if tokens / 16 <= size < 2 * tokens or size == 128]
        tiles += [(32, 2)] * (tokens == 64) + [(8, 4)] * (shape[0] < 1024)
    for size, slices in tiles:
        for groups, depth, stages in FEW if size <= 32 else MANY:
            plan = Plan(size, groups, depth, stages, slices)
            shared = stages * depth * (plan.columns + 33 * groups) + groups * 8192
            if shared > SHARED_BYTES or (plan.columns == 256 and groups != 2):
                continue
            yield plan
            programs = -(-tokens // size) * -(-shape[0] * slices // (64 * groups))
            if tokens >= 16 and slices == 1:
                fill = {waves * MULTIPROCESSORS // programs for waves in (1, 2, 3)}
                yield from (plan._replace(parts=parts) for parts in sorted(fill) if 2 <= parts <= 10)


def binary(plan: Plan) -> Plan:
    """Plans that differ only in how many parts they have share a kernel."""
    return plan._replace(parts=min(plan.parts, 2))


def variants() -> set[Plan]:
    return {binary(plan) for shape in TUNED for tokens in TOKENS for plan in candidates(tokens, shape)}


def compile_plan(plan: Plan, device: str = "cuda") -> None:
    zeros = functools.partial(torch.zeros, device=device)
    weights = mxfp4.Weights(zeros(16, 256, dtype=torch.int32), zeros(16, 32, dtype=torch.uint8), zeros(16))
    q = zeros(1, 2048, dtype=torch.float8_e4m3fn)
    hopper.multiply(zeros(1, 16, dtype=torch.bfloat16), q, zeros(1, 1), weights, None, plan)


def linear(weights: mxfp4.Weights, plan: Plan | None, x: Tensor) -> Tensor:
    """With no plan, the weights are expanded."""
    q, scale = gate_mul_quant(x, None)
    if plan is None:
        return expanded.multiply(q, scale, weights, None)
    out = x.new_empty(len(x), len(weights.codes))
    hopper.multiply(out, q, scale, weights, None, plan)
    return out


def race(copies: Sequence[mxfp4.Weights], x: Tensor, entrants: list[Plan | None]) -> Times:
    """Each entrant's microseconds, fastest first. One whose result is wrong stops the run."""
    q, scale = gate_mul_quant(x, None)
    some = mxfp4.Weights(*(part[-1024:] for part in copies[0]))  # type: ignore[index]
    expected = (q.float() * scale) @ mxfp4.dequantise(some).float().T

    def timed(plan: Plan | None, replays: int) -> float:
        if not error(linear(copies[0], plan, x)[:, -1024:], expected) < 0.01:
            raise ArithmeticError(f"{plan} gives a wrong result at {len(x)} tokens")
        return time_linears([functools.partial(linear, copy, plan) for copy in copies], x, replays)

    times = {plan: timed(plan, 2) for plan in entrants}
    times |= {plan: timed(plan, 8) for plan in sorted(times, key=times.__getitem__)[:FINALISTS]}
    return dict(sorted(times.items(), key=lambda item: item[1]))


def choose(races: list[Times]) -> list[Plan]:
    """A plan for each race, from as few kernels as a greedy search finds: each costs a server's first start."""
    timed = [{plan: us for plan, us in times.items() if plan} for times in races]
    near = [[plan for plan, us in times.items() if us <= NEAR * min(times.values())] for times in timed]
    kept: set[Plan] = set()
    while unserved := [plans for plans in near if not kept & set(map(binary, plans))]:
        kept.add(Counter(binary(plan) for plans in unserved for plan in plans).most_common(1)[0][0])
    return [next(plan for plan in plans if binary(plan) in kept) for plans in near]


def write(machine: str, results: Mapping[tuple[Shape, int], tuple[Times, float]]) -> None:
    """`results` has our times and Humming's."""
    lines = []
    chosen = choose([times for times, _ in results.values()])
    for ((shape, tokens), (times, humming_us)), plan in zip(results.items(), chosen, strict=True):
        expand = times.get(None, math.inf) * NEAR < times[plan]
        ours_us = times[None if expand else plan]
        lines.append(json.dumps([*shape, tokens, plan, expand, round(ours_us, 1), round(humming_us, 1)]))
    head = {"machine": machine, "columns": ["rows", "depth", "tokens", Plan._fields, *Row._fields[2:]]}
    TABLE.write_text(json.dumps(head)[:-1] + ', "rows": [\n' + ",\n".join(lines) + "\n]}\n")


def main() -> None:
    with multiprocessing.get_context("spawn").Pool() as pool:
        pool.map(compile_plan, variants(), chunksize=1)
    results = {}
    for shape in TUNED:
        weights = random_weights(shape)
        copies = [mxfp4.pack(weights.codes, weights.exponents) for _ in copies_of(weights)]
        stock = [humming(weights) for _ in copies]
        for tokens in TOKENS:
            x = activations(tokens, shape)
            times = race(copies, x, [*candidates(tokens, shape), *[None] * (tokens >= 512)])
            results[shape, tokens] = times, time_linears(stock, x)
            print(shape, tokens, next(iter(times.items())), flush=True)
    write(describe_machine(), results)


if __name__ == "__main__":
    main()
