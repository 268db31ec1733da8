"""Which kernels run the experts on Hopper, and with which tiles. `benchmarks/moe_block.py` times the choices."""

import math
from typing import NamedTuple

import triton
from torch import Tensor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from radiance_kernels.gemm.pipeline import WARPS, shared_layout
from radiance_kernels.moe import single
from radiance_kernels.moe.grouping import Grouped
from radiance_kernels.moe.pipeline import HALF, grouped_gemm
from radiance_kernels.moe.weights import Experts, Router


class Stream(NamedTuple):
    """How one GEMM reads its weights, in panels of 8 KiB."""

    program: int  # about so many for a program
    stage: int
    ring: int


class Plan(NamedTuple):
    tokens: int  # the most, a power of two
    columns: int = 8  # of a group
    gate_up: Stream = Stream(16, 2, 10)
    down: Stream = Stream(16, 2, 10)


_PLANS = Plan(8), Plan(16), Plan(32), Plan(64)


def plan_for(tokens: int) -> Plan:
    return next(plan for plan in _PLANS if tokens <= plan.tokens)


def supports(routed: Experts) -> bool:
    _, hidden, width = routed.down.shape
    return hidden % 128 == width * routed.down.element_size() % 128 == routed.interleave % HALF.value == 0


class _Gemm:
    def __init__(
        self,
        weights: list[Tensor],
        scales: list[Tensor | None],
        scale_rows: int,
        stream: Stream,
        *constants: object,
    ) -> None:
        (_, rows, depth), size = weights[0].shape, weights[0].element_size()
        box, layout = [HALF.value, 128 // size], shared_layout(128, 8 * size, 2)
        sources = [TensorDescriptor.from_tensor(weight.flatten(0, 1), box, layout) for weight in weights]
        along = depth * size // 128
        panels = math.gcd(along, stream.stage)
        tiles = math.gcd(rows // 64, triton.next_power_of_2(stream.program // along // 2 + 1))
        stages = min(stream.ring, tiles * along) // panels
        sizes = tiles, panels, stages, triton.next_power_of_2(max(2, tiles * along))
        self._programs = rows // 64 // tiles
        self._arguments = *sources, *scales, rows, depth, scale_rows, *constants, *sizes

    def __call__(self, out: Tensor, x: Tensor, table: Tensor, shared_groups: int) -> None:
        grouped_gemm[self._programs, len(table)](
            out, x, table, shared_groups, *self._arguments, num_warps=WARPS.value, launch_pdl=True
        )


def grouped(router: Router, routed: Experts, shared: Experts | None, plan: Plan) -> Grouped:
    both, width = (routed, shared or routed), routed.down.shape[2]
    weights, scales = [each.gate_up for each in both], [each.gate_up_scale for each in both]
    gate_up = _Gemm(
        weights, scales, routed.scale_rows, plan.gate_up, routed.interleave, router.pairs, plan.columns
    )
    weights, scales = [each.down for each in both], [each.down_scale for each in both]
    down = _Gemm(weights, scales, routed.scale_rows, plan.down, None, 1, plan.columns)
    return Grouped(router, width, (gate_up, down), plan.tokens, plan.columns)


def launches(router: Router, routed: Experts, shared: Experts | None) -> dict[int, Grouped | single.Single]:
    """By the most tokens that each takes."""
    one = single.Single(router, routed, shared, single.Plan())
    return {1: one, **{plan.tokens: grouped(router, routed, shared, plan) for plan in _PLANS}}
