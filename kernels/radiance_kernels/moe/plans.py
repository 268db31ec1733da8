"""Which kernels run the experts' two GEMMs for so many tokens.

On Hopper, measured tables decide. Their shapes are the hidden size and an expert's width, and the tokens of a plan
are those of a group. `benchmarks/moe_block.py --tune` writes them.
"""

import math
from pathlib import Path

import torch

from radiance_kernels.common.support import is_hopper
from radiance_kernels.gemm.plans import Plan, Table
from radiance_kernels.moe import portable
from radiance_kernels.moe.four_bit import FourBitExperts
from radiance_kernels.moe.four_bit import portable as four_bit_portable
from radiance_kernels.moe.table import Gemms
from radiance_kernels.moe.weights import Experts, Matrices

AnyExperts = Experts | FourBitExperts
_TABLES = {bits: Table(Path(__file__).with_name(f"h100-{bits}-bit.json")) for bits in (4, 8, 16)}
_FEW_TOKENS = 16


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
    """By the most tokens that each plan takes, in rising order. Only the tokens of a portable plan count."""
    if not on_hopper:
        narrow, full = Plan(16, 1, 128, 2), 16 * routed.shape[0] // top_k
        return {_FEW_TOKENS: narrow, full: narrow, math.inf: narrow._replace(tokens=64)}
    *rows, last = table_of(routed).rows_for(*routed.shape[1:])
    return {**{row.tokens: row.plan for row in rows}, math.inf: last.plan}


def gemms(
    routed: AnyExperts, shared: Experts | None, pairs: int, plan: Plan, dtype: torch.dtype, on_hopper: bool
) -> Gemms:
    """Each token has `pairs` experts, and activations of `dtype`."""
    (_, hidden, width), columns = routed.shape, plan.tokens
    if isinstance(routed, FourBitExperts):
        first, second = (routed.gate_up, 2 * width, True, pairs), (routed.down, hidden, False, 1)
        if not on_hopper:
            both = four_bit_portable.gemm(*first, columns), four_bit_portable.gemm(*second, columns)
            return Gemms(*both, columns, width, dtype)
        from radiance_kernels.moe.four_bit.hopper import (
            gemm,  # Gluon, which other cards' builds of Triton may lack
        )

        return Gemms(gemm(*first, plan), gemm(*second, plan), columns, width, dtype)
    gate_up, down = Matrices.of(routed, shared)
    if not on_hopper:
        both = portable.gemm(gate_up, pairs, columns, dtype), portable.gemm(down, 1, columns, dtype)
        return Gemms(*both, columns, width, torch.float32)
    from radiance_kernels.moe import hopper

    if columns <= _FEW_TOKENS:
        return Gemms(
            hopper.for_few(gate_up, pairs, plan), hopper.for_few(down, 1, plan), columns, width, torch.float32
        )
    both = hopper.for_many(gate_up, pairs, plan), hopper.for_many(down, 1, plan)
    return Gemms(*both, columns, width, routed.down.dtype)
