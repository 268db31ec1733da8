"""The 4-bit GEMM, bound to its weights and as an op."""

from typing import Any

import torch
from torch import Tensor

from radiance_kernels.common.checks import check_activation
from radiance_kernels.common.registry import define_op
from radiance_kernels.common.support import is_hopper
from radiance_kernels.gemm.bound import WideGemm
from radiance_kernels.gemm.checks import empty_result
from radiance_kernels.gemm.plans import Plan
from radiance_kernels.gemm.w4a16 import layout, plans, portable
from radiance_kernels.gemm.w4a16.layout import Weights


class W4A16Gemm(WideGemm):
    """`rows` gives N where packing has padded it."""

    def __init__(
        self, weights: Weights, rows: int | None = None, dtype: torch.dtype = torch.bfloat16
    ) -> None:
        rows, device = len(weights.codes) if rows is None else rows, weights.codes.device
        _check_weights(weights, rows, dtype)
        super().__init__(rows, weights.depth, dtype, device)
        self._weights = weights
        if is_hopper(device):
            self.use_pipeline(plans.table_for(weights).rows_for(rows, weights.depth))

    def _decoder(self, plan: Plan) -> Any:
        from radiance_kernels.gemm.w4a16 import hopper

        return hopper.decoder(plan, self._weights)

    def _portable(self, out: Tensor, q: Tensor, scale: Tensor, bias: Tensor | None) -> None:
        portable.multiply(out, q, self._weights, bias)


def w4a16_gemm(x: Tensor, weights: Weights, bias: Tensor | None = None, *, rows: int | None = None) -> Tensor:
    """`x @ weights.T + bias`, as [M, N] in the type of `x`. `rows` gives N where packing has padded it."""
    return _op(x, *weights, bias, len(weights.codes) if rows is None else rows)


def w4a16_gemm_reference(
    x: Tensor, weights: Weights, bias: Tensor | None = None, *, rows: int | None = None
) -> Tensor:
    """The torch twin of `w4a16_gemm`, in float64."""
    product = x.double() @ layout.dequantise(weights)[:rows].T
    return (product if bias is None else product + bias).to(x.dtype)


def _check_weights(weights: Weights, rows: int, dtype: torch.dtype) -> None:
    layout.check(weights, dtype)
    if not 0 <= len(weights.codes) - rows < layout.TILE_ROWS:
        raise ValueError(f"rows is {rows}, but the weights have {len(weights.codes)}")


def _allocate(x: Tensor, *arguments: Any) -> Tensor:
    *parts, bias, rows = arguments
    weights, (_, depth) = Weights(*parts), check_activation("x", x)
    _check_weights(weights, rows, x.dtype)
    if depth != weights.depth:
        raise ValueError(f"x must be [M, {weights.depth}], not {list(x.shape)}")
    return empty_result(x, rows, bias, x.dtype, *weights)


def _run(x: Tensor, *arguments: Any) -> Tensor:
    _allocate(x, *arguments)
    *parts, bias, rows = arguments
    return W4A16Gemm(Weights(*parts), rows, x.dtype)(x, bias if bias is None else bias.contiguous())


_op = define_op(
    "w4a16_gemm(Tensor x, Tensor codes, Tensor scales, Tensor? zeros, Tensor? row_scale, Tensor? bias, int rows)"
    " -> Tensor",
    _run,
    _allocate,
)
