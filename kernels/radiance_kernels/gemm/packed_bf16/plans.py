"""The tilings of packed BF16 on the Hopper pipeline. They follow from a rule, and have not been timed."""

import math

from radiance_kernels.gemm.plans import Plan, Row

_PROGRAMS = 264  # two for each multiprocessor of an H100, so that one decodes while the other multiplies


def rows_for(rows: int, depth: int) -> tuple[Row, ...]:
    """A matrix with few rows splits K: among a group's warps for up to 16 tokens, and among programs for more."""
    split = min(4, math.ceil(_PROGRAMS * 64 / rows), math.ceil(depth / 512))
    slices = 4 if split > 2 else split
    plans = {
        8: Plan(8, 1, 128, 4, slices=slices),
        16: Plan(16, 1, 128, 4, slices=min(slices, 2)),
        32: Plan(32, 1, 128, 3, parts=split),
        64: Plan(64, 2, 128, 4, parts=min(split, 3)),
        128: Plan(128, 2, 128, 3, parts=min(split, 3)),
        512: Plan(256, 2, 128, 2, parts=min(split, 3)),
    }
    return tuple(Row(tokens, plan.fitted(depth), False, math.nan, math.nan) for tokens, plan in plans.items())
