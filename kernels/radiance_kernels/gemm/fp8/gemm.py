"""FP8 weights, as checkpoints store them, times a few tokens of FP8 activations."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from radiance_kernels.common.registry import define_op
from radiance_kernels.common.support import is_hopper
from radiance_kernels.gemm.bound import BoundGemm
from radiance_kernels.gemm.checks import check_codes, check_weight, empty_result
from radiance_kernels.gemm.fp8 import portable
from radiance_kernels.gemm.plans import Plan, Table

MOST_TOKENS = 64
TOKEN_BUCKETS = (1, 9, 17, 33)  # one token count for each variant


class Fp8Gemm(BoundGemm):
    """`weight` is [N, K]. Its scale has one entry, or one for each row."""

    PLANS = Table(Path(__file__).with_name("h100.json"))

    def __init__(self, weight: Tensor, weight_scale: Tensor, dtype: torch.dtype = torch.bfloat16) -> None:
        check_weight(weight, 16)
        _check_scale("weight", weight, weight_scale)
        super().__init__(len(weight), weight.shape[1], dtype, weight.device)
        self._weights = weight, weight_scale.reshape(-1).expand(len(weight))
        if is_hopper(weight.device):
            self.use_pipeline(self.PLANS.rows_for(self.rows, self.depth))

    def __call__(self, q: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
        """`scale` has one entry, or one for each token."""
        return super().__call__(q, scale.reshape(-1, 1).expand(len(q), 1), bias)

    def _decoder(self, plan: Plan) -> Any:
        from radiance_kernels.gemm.fp8 import hopper

        return hopper.decoder(plan, *self._weights)

    def _portable(self, out: Tensor, q: Tensor, scale: Tensor, bias: Tensor | None) -> None:
        portable.multiply(out, q, scale, *self._weights, bias)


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
    return _op(q, scale, weight, weight_scale, bias, dtype)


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
    product = (q.double() * scale.reshape(-1, 1)) @ (weight.double() * weight_scale.reshape(-1, 1)).T
    return (product if bias is None else product + bias).to(dtype)


def _check_scale(name: str, codes: Tensor, scale: Tensor) -> None:
    if scale.dtype != torch.float32 or scale.numel() not in (1, len(codes)):
        found = f"{scale.dtype} {list(scale.shape)}"
        raise ValueError(f"the scale of {name} must be 1 or {len(codes)} float32 numbers, not {found}")


def _allocate(
    q: Tensor, scale: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    check_codes("q", q)
    check_weight(weight, 16)
    _check_scale("q", q, scale)
    _check_scale("weight", weight, weight_scale)
    if q.shape[1] != weight.shape[1] or len(q) > MOST_TOKENS:
        raise ValueError(f"q must be [at most {MOST_TOKENS}, {weight.shape[1]}], not {list(q.shape)}")
    return empty_result(q, len(weight), bias, dtype, scale, weight, weight_scale)


def _run(
    q: Tensor, scale: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    _allocate(q, scale, weight, weight_scale, bias, dtype)
    return Fp8Gemm(weight, weight_scale, dtype)(q, scale, bias if bias is None else bias.contiguous())


_op = define_op(
    "fp8_gemm(Tensor q, Tensor scale, Tensor weight, Tensor weight_scale, Tensor? bias, ScalarType dtype)"
    " -> Tensor",
    _run,
    _allocate,
)
