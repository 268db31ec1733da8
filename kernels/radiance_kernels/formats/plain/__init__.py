"""BF16 or FP16 weights as they are stored, for activations of the same type."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from radiance_kernels.gemm.matrix import Stored
from radiance_kernels.gemm.plans import Plan, Table


def why_unfit(weight: Tensor) -> str | None:
    if weight.dtype not in (torch.bfloat16, torch.float16) or weight.dim() != 2 or not weight.numel():
        return f"the weight is {weight.dtype} {list(weight.shape)}, and no matrix of 16 bits"
    if not weight.is_contiguous() or weight.shape[1] % 8 or weight.data_ptr() % 16:
        return "the weight's rows do not follow each other at multiples of 16 bytes"
    return None


class Plain(Stored):
    NAME, BITS = "plain", 16
    PLANS = Table(Path(__file__).with_name("h100.json"))

    def __init__(self, weight: Tensor) -> None:
        if reason := why_unfit(weight):
            raise ValueError(reason)
        super().__init__(weight)

    @staticmethod
    def made_up(rows: int, depth: int, dtype: torch.dtype, device: torch.device | str) -> tuple[Tensor, ...]:
        return (torch.randn(rows, depth, dtype=dtype, device=device).mul_(depth**-0.5),)

    def check_type(self, dtype: torch.dtype) -> None:
        if dtype != self.weight.dtype:
            raise TypeError(
                f"the weights are {self.weight.dtype}, and so must the activations be, not {dtype}"
            )

    def decoder(self, plan: Plan) -> Any:
        from radiance_kernels.formats.plain import hopper

        return hopper.decoder(plan, self.weight)
