"""FP8 weights as checkpoints store them, with a scale for each row or for the whole. Activations are FP8 too."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from radiance_kernels.gemm.matrix import Stored
from radiance_kernels.gemm.ops import check_fp8_weight, check_scale, define_gemm, gemm_reference
from radiance_kernels.gemm.plans import Plan, Table


class Fp8(Stored):
    NAME, BITS, INPUT = "fp8", 8, {}
    PLANS = Table(Path(__file__).with_name("h100.json"))

    def __init__(self, weight: Tensor, scale: Tensor) -> None:
        check_fp8_weight(weight, 16)
        check_scale("weight", scale, len(weight))
        super().__init__(weight, scale.reshape(-1).expand(len(weight)))

    @staticmethod
    def made_up(rows: int, depth: int, dtype: torch.dtype, device: torch.device | str) -> tuple[Tensor, ...]:
        weight = torch.randn(rows, depth, dtype=dtype, device=device).to(torch.float8_e4m3fn)
        return weight, (0.5 + torch.rand(rows, device=device)) * depth**-0.5

    def decoder(self, plan: Plan) -> Any:
        from radiance_kernels.formats.fp8 import hopper

        return hopper.decoder(plan, *self.tensors)


def fp8_gemm(
    q: Tensor,
    scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """`(q * scale) @ (weight * weight_scale).T + bias`. Each scale has one entry, or one for each row."""
    return _op(q, scale, bias, dtype, weight, weight_scale)


def fp8_gemm_reference(
    q: Tensor,
    scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """The torch twin of `fp8_gemm`, in float64."""
    return gemm_reference(Fp8(weight, weight_scale), q, scale.reshape(-1), bias).to(dtype)


_op = define_gemm("fp8_gemm", "Tensor weight, Tensor weight_scale", Fp8)
