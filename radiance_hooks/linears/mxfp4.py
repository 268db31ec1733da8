"""MXFP4 linears, in the checkpoint's layout or in the one that `mxfp4_w4a8` has given them."""

from collections.abc import Sequence
from typing import Any, Literal, Self

from torch import Tensor

from radiance_hooks import LoadContext, binding
from radiance_hooks.binding import names
from radiance_hooks.linears.base import Joined, Linear, bind_again, share
from radiance_hooks.linears.gemm import Gemm
from radiance_hooks.linears.inputs import PER_TOKEN, Input, InputFormat, by_key
from radiance_hooks.linears.producers import check_quantiser
from radiance_kernels.formats import mxfp4
from radiance_kernels.gemm.matrix import Matrix
from radiance_kernels.gemm.plans import Row

Backend = Literal["hopper", "portable", "humming"]
PARAMETERS = ("weight", "weight_scale", "weight_row_scale")  # the fields of `mxfp4.Weights`


class Mxfp4Gemm(Gemm):
    NAME, input = "MXFP4", PER_TOKEN

    def matrix(self, weights: Sequence[Tensor]) -> Matrix:
        return mxfp4.Mxfp4(mxfp4.Weights(*weights), self.rows)

    def dense(self, weights: Sequence[Tensor], rows: range) -> Tensor:
        """Dequantises whole tiles of rows, as the packed layout requires, and then drops the excess."""
        tile = (part[rows.start : rows.start + 128].cpu() for part in weights)
        return mxfp4.dequantise(mxfp4.Weights(*tile))[: len(rows)]


class Mxfp4(Linear):
    @classmethod
    def of(cls, layer: Any, kernel: Any) -> Self | None:
        return cls(layer, kernel) if binding.is_a(kernel, "MxFp4LinearKernel") else None

    @property
    def backend(self) -> Backend | None:
        """None while the layer is vLLM's."""
        return getattr(self.kernel, "radiance_backend", None)

    @property
    def format(self) -> str:
        if self.backend is None:
            return f"MXFP4 on {type(self.kernel).__name__}, not on mxfp4_w4a8"
        return {"hopper": "packed MXFP4", "portable": "MXFP4", "humming": "MXFP4 in Humming's layout"}[
            self.backend
        ]

    @property
    def weights(self) -> tuple[Tensor, ...]:
        return tuple(getattr(self.layer, name) for name in PARAMETERS[: 3 if self.backend == "hopper" else 2])

    def runs_our_kernel(self, x: Input) -> bool:
        return True

    def product(self, x: Input, bias: Tensor | None) -> Tensor:
        if self.backend != "humming":
            return super().product(x, bias)
        if isinstance(x, Tensor):
            return type(self.kernel).apply_weights(self.kernel, self.layer, x, bias)
        out = humming_gemm(self.kernel, self.layer, *PER_TOKEN.unpack(x), bias)
        return out.view(*x.data.shape[:-1], out.shape[-1])

    def can_join(self, other: Linear) -> bool:
        return (
            isinstance(other, Mxfp4)
            and self.backend == other.backend
            and self.backend in ("hopper", "portable")
        )

    def join(self, other: Linear, context: LoadContext) -> Joined:
        weights = tuple(share((self, other), name) for name in PARAMETERS[: len(self.weights)])
        gemm = checked_gemm(weights, len(weights[0]), {None}, context, self.kernel.radiance_gemm.choices)
        bind_again(self, other)

        def multiply(x: Input) -> Tensor:
            return gemm(*PER_TOKEN.unpack(x), weights, None)

        return multiply

    def _accepted(self) -> InputFormat:
        return super()._accepted() if self.backend is None else by_key(self.kernel.radiance_input_key)


def humming_gemm(stock: Any, layer: Any, q: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    """Humming on quantised activations. vLLM's own call would quantise them again."""
    return names.humming_forward(
        stock.layer_config,
        inputs=q,
        input_scale=scale,
        weight=layer.weight,
        weight_scale=layer.weight_scale,
        weight_scale_2=names.get_live_param(layer, "weight_scale_2"),
        bias=getattr(layer, "zero_bias", None) if bias is None else layer.bias,
        locks=stock.locks,
        compute_config=stock.compute_config,
    )


def checked_gemm(
    weights: Sequence[Tensor],
    rows: int,
    biases: set[Tensor | None],
    context: LoadContext,
    choices: Sequence[Row] | None,
) -> Gemm:
    """Checks every variant, since vLLM's warm-up skips sizes between its largest graph and its largest batch."""
    most_tokens = context.vllm_config.scheduler_config.max_num_batched_tokens
    gemm = Mxfp4Gemm(weights, rows, context.model_config.dtype).checked(weights, biases, most_tokens, choices)
    check_quantiser(PER_TOKEN, gemm.ours.depth, context)
    return gemm
