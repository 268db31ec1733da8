"""Block-FP8 weights, as checkpoints store them and DeepGEMM reads them, times FP8 activations in groups of 128."""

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
from radiance_kernels.producers.quantise import GROUP_SIZE as BLOCK


class BlockFp8Gemm(BoundGemm):
    """`weight` is [N, K], and `weight_scale` [N / 128 rounded up, K / 128]."""

    PLANS = Table(Path(__file__).with_name("h100.json"))

    def __init__(self, weight: Tensor, weight_scale: Tensor, dtype: torch.dtype = torch.bfloat16) -> None:
        _check_weights(weight, weight_scale)
        super().__init__(len(weight), weight.shape[1], dtype, weight.device)
        self._weights = weight, weight_scale
        if is_hopper(weight.device):
            self.use_pipeline(self.PLANS.rows_for(self.rows, self.depth))

    def _decoder(self, plan: Plan) -> Any:
        from radiance_kernels.gemm.block_fp8 import hopper

        return hopper.decoder(plan, *self._weights)

    def _portable(self, out: Tensor, q: Tensor, scale: Tensor, bias: Tensor | None) -> None:
        portable.multiply(out, q, scale, *self._weights, bias)


def block_fp8_gemm(
    q: Tensor,
    scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """`(q * scale) @ (weight * weight_scale).T + bias`. `scale` is [M, K / 128], with any strides."""
    return _op(q, scale, weight, weight_scale, bias, dtype)


def block_fp8_gemm_reference(
    q: Tensor,
    scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """The torch twin of `block_fp8_gemm`, in float64."""
    by_weight = weight_scale.repeat_interleave(BLOCK, 0)[: len(weight)].repeat_interleave(BLOCK, 1)
    product = (q.double() * scale.repeat_interleave(BLOCK, 1)) @ (weight.double() * by_weight).T
    return (product if bias is None else product + bias).to(dtype)


def _check_weights(weight: Tensor, weight_scale: Tensor) -> None:
    check_weight(weight, BLOCK)
    _check_scale("weight", weight_scale, [-(-len(weight) // BLOCK), weight.shape[1] // BLOCK])
    if weight_scale.stride(1) != 1 and weight_scale.shape[1] != 1:
        raise ValueError(
            f"the scale of weight must have a last stride of 1, not strides {weight_scale.stride()}"
        )


def _check_scale(name: str, scale: Tensor, shape: list[int]) -> None:
    if scale.dtype != torch.float32 or list(scale.shape) != shape:
        raise ValueError(
            f"the scale of {name} must be float32 {shape}, not {scale.dtype} {list(scale.shape)}"
        )


def _allocate(
    q: Tensor, scale: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    check_codes("q", q)
    _check_weights(weight, weight_scale)
    if q.shape[1] != weight.shape[1]:
        raise ValueError(f"q must be [M, {weight.shape[1]}], not {list(q.shape)}")
    _check_scale("q", scale, [q.shape[0], q.shape[1] // BLOCK])
    return empty_result(q, len(weight), bias, dtype, scale, weight, weight_scale)


def _run(
    q: Tensor, scale: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    _allocate(q, scale, weight, weight_scale, bias, dtype)
    return BlockFp8Gemm(weight, weight_scale, dtype)(q, scale, bias if bias is None else bias.contiguous())


_op = define_op(
    "block_fp8_gemm(Tensor q, Tensor scale, Tensor weight, Tensor weight_scale, Tensor? bias, ScalarType dtype)"
    " -> Tensor",
    _run,
    _allocate,
)
