"""The tilings of the 4-bit GEMM on Hopper. They follow from a rule, and are not tuned."""

import math

from radiance_kernels.gemm.plans import Plan, Row

_PROGRAMS = 256  # groups of warps that keep an H100's memory busy: about two for each SM
_SLICED_COLUMNS = 16  # beyond these, a stage's activations outweigh its weights
_MOST_SPLITS = 4
_UNSPLIT = (
    Plan(4, 1, 256, 4),
    Plan(8, 1, 256, 4),
    Plan(16, 1, 256, 4),
    Plan(32, 1, 128, 4),
    Plan(64, 2, 128, 4),
    Plan(128, 2, 128, 4),
)
_PREFILL = Plan(256, 2, 128, 3)


def rows_for(rows: int, depth: int) -> tuple[Row, ...]:
    """A narrow layer splits K: among the warps of a group while there are few tokens, and else among programs."""
    wanted = min(_MOST_SPLITS, -(-_PROGRAMS * 64 // rows))
    plans = []
    for plan in _UNSPLIT:
        slices = min(1 << (wanted - 1).bit_length(), max(1, _SLICED_COLUMNS // plan.tokens))
        sliced = plan._replace(slices=slices).fitted(depth)
        parts = min(-(-wanted // sliced.slices), depth // (sliced.slices * plan.depth * plan.stages))
        plans.append((plan.tokens, sliced._replace(parts=max(1, parts))))
    plans.append((_PREFILL.tokens, _PREFILL))
    return tuple(Row(tokens, plan, False, math.nan, math.nan) for tokens, plan in plans)
