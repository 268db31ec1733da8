"""MXFP4 linears. Those that `mxfp4_w4a8` has taken have a `Served` kernel."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import torch
from torch import Tensor
from vllm.model_executor.kernels.linear.mxfp4.base import MxFp4LinearKernel

from radiance_hooks import LoadContext
from radiance_hooks.linears.base import Joined, Linear, bind_again, share
from radiance_hooks.linears.gemm import Gemm
from radiance_hooks.linears.inputs import PER_TOKEN, Input
from radiance_hooks.linears.producers import check_quantiser
from radiance_hooks.toolkit import compat
from radiance_kernels.gemm import mxfp4

Backend = Literal["hopper", "portable", "humming"]
PARAMETERS = ("weight", "weight_scale", "weight_row_scale")  # the fields of `mxfp4.Weights`


class Served:
    """What the view needs to know of our kernel class."""

    stock: Any  # the kernel that vLLM chose
    backend: Backend | None = None  # None until the weights arrive, and if the layer is left to `stock`
    rows = 0


class Mxfp4Gemm(Gemm):
    NAME, input = "MXFP4", PER_TOKEN

    def kernel_for(self, weights: Sequence[Tensor]) -> mxfp4.Mxfp4Gemm:
        return mxfp4.Mxfp4Gemm(mxfp4.Weights(*weights), self.rows, self.dtype)

    @staticmethod
    def unbound(
        q: Tensor,
        scale: Tensor,
        weights: Sequence[Tensor],
        bias: Tensor | None,
        rows: int,
        dtype: torch.dtype,
    ) -> Tensor:
        return mxfp4.mxfp4_gemm(q, scale, mxfp4.Weights(*weights), bias, rows=rows, dtype=dtype)

    @staticmethod
    def dense(weights: Sequence[Tensor], rows: range) -> Tensor:
        """The packed layout comes in whole tiles of rows."""
        tile = (part[rows.start : rows.start + 128].cpu() for part in weights)
        return mxfp4.dequantise(mxfp4.Weights(*tile))[: len(rows)]


class Mxfp4(Linear):
    @classmethod
    def of(cls, layer: Any) -> Self | None:
        kernel = compat.kernel_of(layer, MxFp4LinearKernel)
        return None if kernel is None else cls(layer, kernel)

    @property
    def backend(self) -> Backend | None:
        return self.kernel.backend if isinstance(self.kernel, Served) else None

    @property
    def format(self) -> str:
        if self.backend is None:
            return f"MXFP4 on {type(getattr(self.kernel, 'stock', self.kernel)).__name__}, not on mxfp4_w4a8"
        return {"hopper": "packed MXFP4", "portable": "MXFP4", "humming": "MXFP4 in Humming's layout"}[
            self.backend
        ]

    @property
    def weights(self) -> tuple[Tensor, ...]:
        return weights_of(self.layer, self.backend)

    def serve(self, context: LoadContext) -> None:
        self.kernel.radiance_gemm = checked_gemm(self.weights, self.kernel.rows, self._biases(), context)

    def can_join(self, other: Linear) -> bool:
        return (
            isinstance(other, Mxfp4)
            and self.backend == other.backend
            and self.backend in ("hopper", "portable")
        )

    def join(self, other: Linear, context: LoadContext) -> Joined:
        weights = tuple(share((self, other), name) for name in PARAMETERS[: len(self.weights)])
        gemm = checked_gemm(weights, len(weights[0]), {None}, context)
        bind_again(self, other)

        def multiply(x: Input) -> Tensor:
            return gemm(*PER_TOKEN.unpack(x)[:2], weights, None)

        return multiply


def weights_of(layer: Any, backend: Backend | None) -> tuple[Tensor, ...]:
    stored = layer.weight, layer.weight_scale
    return (*stored, layer.weight_row_scale) if backend == "hopper" else stored


def humming_gemm(stock: Any, layer: Any, q: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    """Humming on quantised activations. vLLM's own call would quantise them again."""
    from vllm.model_executor.utils import get_live_param
    from vllm.utils.humming import humming_forward

    return humming_forward(
        stock.layer_config,
        inputs=q,
        input_scale=scale,
        weight=layer.weight,
        weight_scale=layer.weight_scale,
        weight_scale_2=get_live_param(layer, "weight_scale_2"),
        bias=getattr(layer, "zero_bias", None) if bias is None else layer.bias,
        locks=stock.locks,
        compute_config=stock.compute_config,
    )


def checked_gemm(
    weights: Sequence[Tensor], rows: int, biases: set[Tensor | None], context: LoadContext
) -> Gemm:
    """vLLM's own warm-up leaves out token counts between its largest graph and its largest batch."""
    most_tokens = context.vllm_config.scheduler_config.max_num_batched_tokens
    gemm = Mxfp4Gemm.checked(weights, rows, context.model_config.dtype, biases, most_tokens)
    check_quantiser(PER_TOKEN, gemm.ours.depth, context)
    return gemm
