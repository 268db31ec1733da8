"""BF16 or FP16 weights times a few tokens of the same type."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from radiance_kernels.common.support import is_hopper
from radiance_kernels.gemm.bound import WideGemm
from radiance_kernels.gemm.fp8 import portable
from radiance_kernels.gemm.plans import Plan, Table

MOST_TOKENS = 64


def why_unfit(weight: Tensor) -> str | None:
    if weight.dtype not in (torch.bfloat16, torch.float16) or weight.dim() != 2 or not weight.numel():
        return f"the weight is {weight.dtype} {list(weight.shape)}, and no matrix of 16 bits"
    if not weight.is_contiguous() or weight.shape[1] % 8 or weight.data_ptr() % 16:
        return "the weight's rows do not follow each other at multiples of 16 bytes"
    return None


class PlainGemm(WideGemm):
    """`weight` is [N, K]."""

    PLANS = Table(Path(__file__).with_name("h100.json"))

    def __init__(self, weight: Tensor) -> None:
        if reason := why_unfit(weight):
            raise ValueError(reason)
        super().__init__(len(weight), weight.shape[1], weight.dtype, weight.device)
        self._weight = weight
        if is_hopper(weight.device):
            self.use_pipeline(self.PLANS.rows_for(self.rows, self.depth))

    def _decoder(self, plan: Plan) -> Any:
        from radiance_kernels.gemm.plain import hopper

        return hopper.decoder(plan, self._weight)

    def _portable(self, out: Tensor, q: Tensor, scale: Tensor, bias: Tensor | None) -> None:
        portable.multiply(out, q, None, self._weight, None, bias)
