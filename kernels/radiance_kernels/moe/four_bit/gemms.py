"""Which kernels run the two GEMMs of 4-bit experts, and for how many tokens."""

import math
from typing import TYPE_CHECKING, NamedTuple

from radiance_kernels.common.support import is_hopper
from radiance_kernels.moe.four_bit import portable
from radiance_kernels.moe.four_bit.weights import FourBitExperts, FourBitGemm

if TYPE_CHECKING:
    from radiance_kernels.moe.four_bit.hopper import Tiling

_PORTABLE_COLUMNS = {16: 16, math.inf: 64}


class Gemms(NamedTuple):
    both: tuple[FourBitGemm, FourBitGemm]
    columns: int  # of a group


def suits_pipeline(hidden: int, width: int) -> bool:
    return hidden % 128 == width % 128 == 0


def has_pipeline(experts: FourBitExperts) -> bool:
    return is_hopper(experts.down.codes.device) and suits_pipeline(*experts.shape[1:])


def gemms_for(experts: FourBitExperts, top_k: int) -> dict[float, Gemms]:
    """By the most tokens that an expert gets on average, in rising order."""
    if not has_pipeline(experts):
        return {most: portable_gemms(experts, top_k, columns) for most, columns in _PORTABLE_COLUMNS.items()}
    from radiance_kernels.moe.four_bit import hopper  # Gluon, which other cards' builds of Triton may lack

    return {most: tiled(experts, top_k, tiling) for most, tiling in hopper.TILINGS.items()}


def tiled(experts: FourBitExperts, top_k: int, tiling: "Tiling") -> Gemms:
    from radiance_kernels.moe.four_bit import hopper

    (_, hidden, width), columns = experts.shape, tiling.columns
    gate_up = hopper.gemm(experts.gate_up, 2 * width, True, top_k, columns, tiling.gate_up)
    return Gemms((gate_up, hopper.gemm(experts.down, hidden, False, 1, columns, tiling.down)), columns)


def portable_gemms(experts: FourBitExperts, top_k: int, columns: int) -> Gemms:
    _, hidden, width = experts.shape
    gate_up = portable.gemm(experts.gate_up, 2 * width, True, top_k, columns)
    return Gemms((gate_up, portable.gemm(experts.down, hidden, False, 1, columns)), columns)
