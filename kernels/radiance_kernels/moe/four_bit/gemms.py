"""Which kernel runs the two GEMMs of 4-bit experts. The tiles follow from a rule, and are not tuned."""

from typing import NamedTuple

from radiance_kernels.common.support import is_hopper
from radiance_kernels.moe.four_bit import portable
from radiance_kernels.moe.four_bit.weights import FourBitExperts
from radiance_kernels.moe.grouping import Gemm


class Gemms(NamedTuple):
    both: tuple[Gemm, Gemm]
    columns: int  # of a group


def has_pipeline(experts: FourBitExperts) -> bool:
    _, hidden, width = experts.shape
    return is_hopper(experts.down.codes.device) and hidden % 128 == width % 128 == 0


def gemms_for(experts: FourBitExperts, top_k: int, *, crowded: bool = False) -> Gemms:
    """`crowded` is for steps in which the usual expert has more tokens than one small group holds."""
    gemm, columns = portable.gemm, 64 if crowded else 16
    if has_pipeline(experts) and not crowded:
        from radiance_kernels.moe.four_bit import (
            hopper,  # Gluon, which other cards' builds of Triton may lack
        )

        gemm, columns = hopper.gemm, 8
    (_, hidden, width), common = experts.shape, (experts.activations, columns)
    gate_up = gemm(experts.gate_up, 2 * width, True, top_k, *common)
    return Gemms((gate_up, gemm(experts.down, hidden, False, 1, *common)), columns)
