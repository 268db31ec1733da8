"""FP8 linears with a scale for each 128 x 128 block of weights, as in Qwen's own FP8 checkpoints.

Our GEMM reads the weights and scales as vLLM leaves them for DeepGEMM or CUTLASS, so there is one copy.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.model_executor.kernels.linear.scaled_mm.BlockScaledMMLinearKernel import (
    Fp8BlockScaledMMLinearKernel,
)
from vllm.model_executor.kernels.linear.scaled_mm.cutlass import CutlassFp8BlockScaledMMKernel
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.utils import deep_gemm

from radiance_hooks import LoadContext
from radiance_hooks.linears.base import Linear
from radiance_hooks.linears.gemm import Gemm, bound_to
from radiance_hooks.linears.inputs import PER_128, PLAIN, Input, InputFormat
from radiance_hooks.linears.producers import check_quantiser
from radiance_hooks.toolkit import compat
from radiance_kernels.common.registry import define_op
from radiance_kernels.gemm import block_fp8, fp8

_ON_DEEP_GEMM = ("FlashInferFp8DeepGEMMDynamicBlockScaledKernel", "DeepGemmFp8BlockScaledMMKernel")
_FLASHINFER_TOKENS = (
    32  # below these, vLLM's default is FlashInfer, which does not round its activations' scales
)


class BlockGemm(Gemm):
    NAME, MOST_TOKENS, input = "block-FP8", fp8.MOST_TOKENS, PER_128

    @staticmethod
    def weights_of(layer: Any) -> tuple[Tensor, Tensor]:
        """`quant_method: fp8` and compressed-tensors have different names for the scales."""
        scale = getattr(layer, "weight_scale_inv", None)
        return layer.weight, layer.weight_scale if scale is None else scale

    def kernel_for(self, weights: Sequence[Tensor]) -> block_fp8.BlockFp8Gemm:
        return block_fp8.BlockFp8Gemm(weights[0], weights[1], self.dtype)

    @staticmethod
    def dense(weights: Sequence[Tensor], rows: range) -> Tensor:
        scales = weights[1][rows.start // 128].cpu().repeat_interleave(128)
        return weights[0][rows.start : rows.stop].cpu().double() * scales

    def apply(self, layer: Any, kernel: Any, x: Input, bias: Tensor | None) -> Tensor:
        """The whole linear, for quantised or 16-bit input. `kernel` is vLLM's."""
        weights, compiling = self.weights_of(layer), torch.compiler.is_compiling()
        if compiling and isinstance(x, Tensor) and not kernel.apply_input_quant:
            out = _quantising_op(x.reshape(-1, x.shape[-1]), *weights, bias)
            return out.view(*x.shape[:-1], self.rows)
        # Inductor may fuse vLLM's own quantiser with what comes before it.
        q, scale, _, leading = self.input.unpack(x, kernel.quant_fp8 if compiling else None)
        return self(q, scale, weights, bias).view(*leading, self.rows)


class BesideDeepGemm(BlockGemm):
    @staticmethod
    def unbound(
        q: Tensor,
        scale: Tensor,
        weights: Sequence[Tensor],
        bias: Tensor | None,
        rows: int,
        dtype: torch.dtype,
    ) -> Tensor:
        out = q.new_empty((q.shape[0], rows), dtype=dtype)
        deep_gemm.fp8_gemm_nt((q, scale), (weights[0], weights[1]), out)
        return out if bias is None else out.add_(bias)


class BesideCutlass(BlockGemm):
    @staticmethod
    def unbound(
        q: Tensor,
        scale: Tensor,
        weights: Sequence[Tensor],
        bias: Tensor | None,
        rows: int,
        dtype: torch.dtype,
    ) -> Tensor:
        out = _custom_ops.cutlass_scaled_mm(q, weights[0].T, scale, weights[1].T, dtype)
        return out if bias is None else out + bias


class BlockFp8(Linear):
    format = "block FP8"

    @classmethod
    def of(cls, layer: Any) -> Self | None:
        """The layer itself may hold DeepGEMM's kernel for warm-up, which is not the one that it calls."""
        kernel = compat.kernel_of(compat.method_of(layer), Fp8BlockScaledMMLinearKernel)
        return None if kernel is None else cls(layer, kernel)

    @property
    def weights(self) -> tuple[Tensor, ...]:
        return BlockGemm.weights_of(self.layer)

    def why_no_gemm(self) -> str | None:
        weight, scale = self.weights
        if self._gemm_class() is None:
            return f"it runs on {type(self.kernel).__name__}, and not on DeepGEMM or CUTLASS"
        if getattr(self.layer, "is_bmm", False) or weight.dim() != 2 or not weight.is_contiguous():
            return "its weights are padded or batched"
        blocks = -(-len(weight) // 128), self.depth / 128
        if self.kernel.config.activation_quant_key != PER_128.key or scale.shape != blocks:
            return "its scales are not for whole blocks of 128 x 128"
        return None if scale.dtype == torch.float32 else f"its scales are {scale.dtype}, not float32"

    def as_expert(self) -> tuple[Tensor, Tensor] | None:
        return None if self.why_no_gemm() else BlockGemm.weights_of(self.layer)

    def serve(self, context: LoadContext) -> None:
        kind, weights = self._gemm_class(), self.weights
        assert kind is not None
        gemm = kind.checked(
            weights, len(weights[0]), context.model_config.dtype, self._biases(), fp8.MOST_TOKENS
        )
        gemm.input = self._quantised_as_stock()
        check_quantiser(gemm.input, self.depth, context)
        self.kernel.radiance_gemm = gemm

    def _quantised_as_stock(self) -> InputFormat:
        """vLLM rounds the activations' scales up to powers of two for DeepGEMM. Our results stay closest if we do."""
        deep_gemm_kernel = getattr(self.kernel, "fallback", self.kernel)
        if not getattr(deep_gemm_kernel, "use_deep_gemm_e8m0", False):
            return PER_128
        return dataclasses.replace(
            PER_128, round_from=1 if deep_gemm_kernel is self.kernel else _FLASHINFER_TOKENS
        )

    def _gemm_class(self) -> type[BlockGemm] | None:
        if any(kind.__name__ in _ON_DEEP_GEMM for kind in type(self.kernel).__mro__):
            return BesideDeepGemm
        return BesideCutlass if isinstance(self.kernel, CutlassFp8BlockScaledMMKernel) else None

    def _accepted(self) -> InputFormat:
        if self.gemm is None:
            return super()._accepted()
        return PLAIN if getattr(self.layer, "requires_unquantized_input", False) else self.gemm.input


def _quantise_and_multiply(x: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None) -> Tensor:
    """Long prefills run without CUDA graphs, where a second op or a Triton launch would cost more than stock's."""
    weights, gemm = (weight, weight_scale), bound_to(weight, len(weight))
    if gemm is not None and gemm.takes(len(x)):
        return gemm.multiply(*gemm.input.quantise(x), weights, bias)
    q, scale = fp8_utils.per_token_group_quant_fp8(x, 128, column_major_scales=True)
    return BesideDeepGemm.unbound(q, scale, weights, bias, len(weight), x.dtype)


_quantising_op = define_op(
    "block_linear(Tensor x, Tensor weight, Tensor weight_scale, Tensor? bias) -> Tensor",
    _quantise_and_multiply,
    lambda x, weight, weight_scale, bias: x.new_empty((x.shape[0], weight.shape[0])),
)
