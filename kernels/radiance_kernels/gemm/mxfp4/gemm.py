"""MXFP4 weights times per-token FP8 activations."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from radiance_kernels.common.launch import for_tma
from radiance_kernels.common.registry import define_op
from radiance_kernels.common.support import is_hopper
from radiance_kernels.gemm.bound import BoundGemm
from radiance_kernels.gemm.checks import empty_result
from radiance_kernels.gemm.mxfp4 import layout, portable
from radiance_kernels.gemm.mxfp4.layout import Weights
from radiance_kernels.gemm.plans import Plan, Table


class Mxfp4Gemm(BoundGemm):
    """`rows` gives N where packing has padded it."""

    PLANS = Table(Path(__file__).with_name("h100.json"))
    PORTABLE_BUCKETS = portable.TOKEN_BUCKETS

    def __init__(
        self, weights: Weights, rows: int | None = None, dtype: torch.dtype = torch.bfloat16
    ) -> None:
        rows, device = len(weights.codes) if rows is None else rows, weights.codes.device
        _check_weights(weights, rows)
        super().__init__(rows, weights.depth, dtype, device)
        self._weights = weights
        self._may_expand = dtype == torch.bfloat16 and rows == len(weights.codes)
        if weights.row_scale is not None:
            if not reads_packed(device):
                raise ValueError(f"packed weights need a Hopper card, which {device} is not")
            self.use_pipeline(self.PLANS.rows_for(len(weights.codes), weights.depth))

    def __call__(self, q: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
        choice = self.choice(len(q))
        if choice is None or not (choice.expand and self._may_expand):
            return super().__call__(q, scale, bias)
        from radiance_kernels.gemm.mxfp4 import expanded

        with torch.cuda.device(q.get_device()):
            return expanded.multiply(
                for_tma(q), scale.flatten().contiguous().view(-1, 1), self._weights, bias
            )

    def _decoder(self, plan: Plan) -> Any:
        from radiance_kernels.gemm.mxfp4 import hopper

        return hopper.decoder(plan, *self._weights)  # type: ignore[arg-type]

    def _portable(self, out: Tensor, q: Tensor, scale: Tensor, bias: Tensor | None) -> None:
        portable.multiply(out, q, scale.contiguous(), self._weights, bias)


def mxfp4_gemm(
    q: Tensor,
    scale: Tensor,
    weights: Weights,
    bias: Tensor | None = None,
    *,
    rows: int | None = None,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """`(q * scale) @ weights.T + bias`, as [M, N]. `rows` gives N where packing has padded it."""
    return _op(q, scale, *weights, bias, len(weights.codes) if rows is None else rows, dtype)


def mxfp4_gemm_reference(
    q: Tensor,
    scale: Tensor,
    weights: Weights,
    bias: Tensor | None = None,
    *,
    rows: int | None = None,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """The torch twin of `mxfp4_gemm`, in float64."""
    product = (q.double() * scale) @ layout.dequantise(weights)[:rows].T
    return (product if bias is None else product + bias).to(dtype)


def reads_packed(device: torch.device) -> bool:
    """Whether `mxfp4_gemm` takes packed weights on `device`. It takes the checkpoint's layout everywhere."""
    return is_hopper(device)


def _check_weights(weights: Weights, rows: int) -> None:
    layout.check(weights)
    if not 0 <= len(weights.codes) - rows < (1 if weights.row_scale is None else layout.TILE_ROWS):
        raise ValueError(f"rows is {rows}, but the weights have {len(weights.codes)}")


def _allocate(
    q: Tensor,
    scale: Tensor,
    codes: Tensor,
    exponents: Tensor,
    row_scale: Tensor | None,
    bias: Tensor | None,
    rows: int,
    dtype: torch.dtype,
) -> Tensor:
    weights = Weights(codes, exponents, row_scale)
    _check_weights(weights, rows)
    if q.dtype != torch.float8_e4m3fn or scale.dtype != torch.float32:
        raise TypeError(f"q and scale must be float8_e4m3fn and float32, not {q.dtype} and {scale.dtype}")
    if q.dim() != 2 or q.shape[1] != weights.depth or scale.shape != (q.shape[0], 1):
        shapes = f"{list(q.shape)} and {list(scale.shape)}"
        raise ValueError(f"q and scale must be [M, {weights.depth}] and [M, 1], not {shapes}")
    return empty_result(q, rows, bias, dtype, scale, *weights)


def _run(
    q: Tensor,
    scale: Tensor,
    codes: Tensor,
    exponents: Tensor,
    row_scale: Tensor | None,
    bias: Tensor | None,
    rows: int,
    dtype: torch.dtype,
) -> Tensor:
    _allocate(q, scale, codes, exponents, row_scale, bias, rows, dtype)
    gemm = Mxfp4Gemm(Weights(codes, exponents, row_scale), rows, dtype)
    return gemm(q, scale, bias if bias is None else bias.contiguous())


_op = define_op(
    "mxfp4_gemm(Tensor q, Tensor scale, Tensor codes, Tensor exponents, Tensor? row_scale, Tensor? bias,"
    " int rows, ScalarType dtype) -> Tensor",
    _run,
    _allocate,
)
