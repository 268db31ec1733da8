"""FP8 linears on vLLM's CUTLASS kernel, with a weight scale for each row or for the whole."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from radiance_hooks import LoadContext, binding
from radiance_hooks.binding import compat, names
from radiance_hooks.linears import inputs
from radiance_hooks.linears.base import Joined, Linear, bind_again, share
from radiance_hooks.linears.gemm import Gemm
from radiance_hooks.linears.inputs import PER_TOKEN, Input, InputFormat
from radiance_kernels.formats import fp8
from radiance_kernels.gemm.matrix import STORED_TOKENS, Matrix


class Fp8Gemm(Gemm):
    """The weight is [K, N], as vLLM holds it."""

    NAME, MOST_TOKENS, input = "FP8", STORED_TOKENS, PER_TOKEN

    def matrix(self, weights: Sequence[Tensor]) -> Matrix:
        return fp8.Fp8(weights[0].T, weights[1])

    @classmethod
    def unbound(
        cls,
        q: Tensor,
        scale: Any,
        weights: Sequence[Tensor],
        bias: Tensor | None,
        rows: int,
        dtype: torch.dtype,
    ) -> Tensor:
        return names.cutlass_scaled_mm(q, weights[0], scale, weights[1], dtype, bias)

    def dense(self, weights: Sequence[Tensor], rows: range) -> Tensor:
        weight, by_row = weights[0].T, weights[1].reshape(-1, 1).expand(weights[0].shape[1], 1)
        return weight[rows.start : rows.stop].cpu().double() * by_row[rows.start : rows.stop].cpu()


class Fp8(Linear):
    @classmethod
    def of(cls, layer: Any, kernel: Any) -> Self | None:
        """Recognises CUTLASS by `logical_output_size`. vLLM's other FP8 kernels never pad their weight, and lack it."""
        is_on_cutlass = all(
            hasattr(kernel, name) for name in ("quant_fp8", "layer_param_names", "logical_output_size")
        )
        return cls(layer, kernel) if is_on_cutlass else None

    @property
    def format(self) -> str:
        return "FP8" if self._is_joinable() else "FP8 without a scale for each row and each token"

    @property
    def weights(self) -> tuple[Tensor, ...]:
        return tuple(getattr(self.layer, name) for name in self.kernel.layer_param_names[:2])

    @property
    def activations(self) -> InputFormat:
        """How the kernel quantises, whether or not a producer may do it."""
        return inputs.by_key(self.kernel.config.activation_quant_key)

    def why_no_gemm(self) -> str | None:
        if binding.find("cutlass_scaled_mm") is None:
            return "this vLLM has no cutlass_scaled_mm for larger steps"
        if self.weights[0].shape != (self.depth, self.kernel.logical_output_size):
            return "its weights are padded"
        return None if self.depth % 16 == 0 else "its input width is no multiple of 16"

    def new_gemm(self, context: LoadContext) -> Gemm:
        return _bound(self.weights, context)

    def operands(self, gemm: Gemm, x: Input) -> tuple[Tensor, Tensor | None]:
        """vLLM's own quantiser keeps the codes stock's, and Inductor can fuse it with what comes before."""
        if not isinstance(x, Tensor):
            return self.activations.unpack(x)
        scale, cap = (getattr(self.layer, name, None) for name in self.kernel.layer_param_names[2:])
        return self.kernel.quant_fp8(x.reshape(-1, x.shape[-1]), scale, cap)

    def as_expert(self) -> tuple[Tensor, Tensor] | None:
        weight, scale = self.weights
        return (weight.T, scale.view(-1, 1)) if self._is_joinable() else None

    def can_join(self, other: Linear) -> bool:
        return isinstance(other, Fp8) and self._is_joinable() and other._is_joinable()

    def join(self, other: Linear, context: LoadContext) -> Joined:
        weights = share((self, other), "weight", transposed=True), share((self, other), "weight_scale")
        gemm = (
            None
            if self.gemm is None
            else _bound(weights, context).checked(weights, {None}, STORED_TOKENS, self.gemm.choices)
        )
        bind_again(self, other)
        dtype = context.model_config.dtype
        quantise = self.kernel.quant_fp8  # vLLM's own quantiser, so the FP8 codes equal stock's

        def multiply(x: Input) -> Tensor:
            q, scale = PER_TOKEN.unpack(x, quantise)
            if gemm is None:
                return Fp8Gemm.unbound(q, scale, weights, None, 0, dtype)
            return gemm(q, scale, weights, None)

        return multiply

    def _is_joinable(self) -> bool:
        weight, scale = self.weights
        is_exact = scale.numel() == weight.shape[1] and len(weight) == self.depth
        return (
            is_exact and self.activations == PER_TOKEN and getattr(self.layer, "input_scale_ub", None) is None
        )


def _bound(weights: Sequence[Tensor], context: LoadContext) -> Gemm:
    # Without CUDA graphs, launch overhead dominates, and CUTLASS launches faster.
    in_graphs_only = compat.has_cuda_graphs(context.vllm_config)
    rows, dtype = weights[0].shape[1], context.model_config.dtype
    return Fp8Gemm(weights, rows, dtype, in_graphs_only)
