"""Which kernels run the experts' two GEMMs for this many tokens.

On Hopper, measured tables decide. Their shapes are the hidden size and an expert's width, and the tokens of a plan
are those of a group. `benchmarks/moe_block.py --tune` writes them.
"""

import math
from pathlib import Path

import torch

from radiance_kernels.common.launch import target_of
from radiance_kernels.common.support import is_hopper
from radiance_kernels.gemm.grouped import portable
from radiance_kernels.gemm.grouped.table import Gemms
from radiance_kernels.gemm.plans import Plan, Table
from radiance_kernels.moe.four_bit import FourBitExperts
from radiance_kernels.moe.weights import Experts

AnyExperts = Experts | FourBitExperts
_TABLES = {bits: Table(Path(__file__).with_name(f"h100-{bits}-bit.json")) for bits in (4, 8, 16)}
_FEW_TOKENS = 16
# groups, depth and stages of a 4-bit plan, by the tokens of a group
_FOUR_BIT_PLANS = {
    8: ((1, 256, 4), (2, 256, 2)),
    16: ((2, 256, 2), (2, 128, 3)),
    32: ((4, 128, 2), (2, 128, 3)),
    64: ((2, 128, 2), (4, 128, 3), (4, 128, 2)),
}


def suits_pipeline(hidden: int, width: int, multiple: int = 128) -> bool:
    return hidden % 128 == width % multiple == 0


def has_pipeline(routed: AnyExperts) -> bool:
    if isinstance(routed, FourBitExperts):
        suits = suits_pipeline(*routed.shape[1:])
    else:
        hidden, width = routed.shape[1:]
        suits = (
            suits_pipeline(hidden, width, 128 // routed.down.element_size()) and not routed.interleave % 32
        )
    return suits and is_hopper(routed.tensors[0].device)


def table_of(routed: AnyExperts) -> Table:
    return _TABLES[4 if isinstance(routed, FourBitExperts) else 8 * routed.down.element_size()]


def choices(routed: AnyExperts, top_k: int, on_hopper: bool) -> dict[float, Plan]:
    """By the most tokens that each plan takes, in rising order."""
    if not on_hopper:
        full = max(16 * routed.shape[0] // top_k, 2 * _FEW_TOKENS)
        stages = 4 if target_of(routed.tensors[0].device).ptx else 3  # AMD's cards have less shared memory
        return {_FEW_TOKENS: Plan(8, 2, 128, stages), full: Plan(16, 2, 128, 3), math.inf: _widest(routed)}
    *rows, last = table_of(routed).rows_for(*routed.shape[1:])
    return {**{row.tokens: row.plan for row in rows}, math.inf: last.plan}


def _widest(routed: AnyExperts) -> Plan:
    """The largest portable tile that neither spills nor exceeds a card's shared memory."""
    if isinstance(routed, FourBitExperts):
        return Plan(64, 4, 32, 3)
    if routed.scale_rows <= 1:
        return Plan(64, 4, 64, 2)
    return Plan(32, 4 if target_of(routed.down.device).ptx else 2, 64, 2)  # blocks need a second accumulator


def can_weigh(routed: AnyExperts, plan: Plan, on_hopper: bool) -> bool:
    """Whether the plan's GEMM applies the router's weights. Hopper's kernel for small groups does not."""
    if not on_hopper or not isinstance(routed, Experts):
        return True
    from radiance_kernels.gemm.grouped import hopper

    return plan.tokens > hopper.RESIDENT_TOKENS


def candidates(routed: AnyExperts, top_k: int, tokens: int) -> list[Plan]:
    """The plans that are worth timing."""
    share = tokens * top_k / routed.shape[0]
    sizes = [size for size in _FOUR_BIT_PLANS if min(share / 2, 32) <= size <= max(8 * share, 8)]
    if not has_pipeline(routed):
        least = 1 + isinstance(routed, FourBitExperts)
        tiles = (least, 128, 4), (least, 256, 3), (2 * least, 128, 3), (2 * least, 64, 3)
        return [Plan(size, *tile) for size in sizes for tile in tiles]
    if isinstance(routed, FourBitExperts):
        return [Plan(size, *rest) for size in sizes for rest in _FOUR_BIT_PLANS[size]]
    few, narrow, wide = (
        [Plan(8, 1, 256, 5)],
        [Plan(64, 1, 256, 4), Plan(64, 1, 256, 5)],
        [Plan(128, 2, 256, 4)],
    )
    return few * (tokens <= 16) + narrow * (4 < tokens <= 2048) + wide * (tokens >= 1024)


def gemms(
    routed: AnyExperts, shared: Experts | None, pairs: int, plan: Plan, dtype: torch.dtype, on_hopper: bool
) -> Gemms:
    """Each token has `pairs` experts, and activations of `dtype`."""
    (gate_up, down), columns, width = routed.stacks(shared), plan.tokens, routed.shape[2]
    between = torch.float32 if isinstance(routed, Experts) else dtype
    if not on_hopper:
        both = portable.gemm(gate_up, pairs, plan, dtype), portable.gemm(down, 1, plan, dtype)
        return Gemms(*both, columns, width, between)
    from radiance_kernels.gemm.grouped import hopper  # Gluon, which other cards' builds of Triton may lack

    if isinstance(routed, Experts) and columns > hopper.RESIDENT_TOKENS:
        between = routed.down.dtype
    return Gemms(hopper.gemm(gate_up, pairs, plan), hopper.gemm(down, 1, plan), columns, width, between)
