"""FP8 linears with a scale for each 128 x 128 block of weights, as in Qwen's own FP8 checkpoints.

Our GEMM reads the weights and scales as vLLM leaves them for DeepGEMM or CUTLASS, so there is one copy.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from radiance_hooks import LoadContext, binding
from radiance_hooks.binding import names
from radiance_hooks.linears.base import Linear
from radiance_hooks.linears.gemm import Gemm
from radiance_hooks.linears.inputs import PER_128, PLAIN, Input, InputFormat
from radiance_hooks.linears.producers import check_quantiser
from radiance_kernels.formats import block_fp8
from radiance_kernels.gemm.matrix import STORED_TOKENS, Matrix

# Below these, vLLM's default is FlashInfer, which does not round its activations' scales.
_FLASHINFER_TOKENS = 32


class BlockGemm(Gemm):
    NAME, MOST_TOKENS, input = "block-FP8", STORED_TOKENS, PER_128

    @staticmethod
    def weights_of(layer: Any) -> tuple[Tensor, Tensor]:
        """`quant_method: fp8` and compressed-tensors have different names for the scales."""
        scale = getattr(layer, "weight_scale_inv", None)
        return layer.weight, layer.weight_scale if scale is None else scale

    def matrix(self, weights: Sequence[Tensor]) -> Matrix:
        return block_fp8.BlockFp8(weights[0], weights[1])

    def dense(self, weights: Sequence[Tensor], rows: range) -> Tensor:
        scales = weights[1][rows.start // 128].cpu().repeat_interleave(128)
        return weights[0][rows.start : rows.stop].cpu().double() * scales

    def run(self, q: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
        return super().run(*(self.input.quantise(q) if scale is None else (q, scale)), bias)


class BesideDeepGemm(BlockGemm):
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
        if scale is None:
            q, scale = names.per_token_group_quant_fp8(q, 128, column_major_scales=True)
        out = q.new_empty((q.shape[0], rows), dtype=dtype)
        names.fp8_gemm_nt((q, scale), (weights[0], weights[1]), out)
        return out if bias is None else out.add_(bias)


class BesideCutlass(BlockGemm):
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
        out = names.cutlass_scaled_mm(q, weights[0].T, scale, weights[1].T, dtype)
        return out if bias is None else out + bias


class BlockFp8(Linear):
    format = "block FP8"

    @classmethod
    def of(cls, layer: Any, kernel: Any) -> Self | None:
        has_blocks = hasattr(kernel, "weight_group_shape") and hasattr(kernel, "quant_fp8")
        return cls(layer, kernel) if has_blocks else None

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

    def new_gemm(self, context: LoadContext) -> Gemm:
        kind, weights = self._gemm_class(), self.weights
        assert kind is not None
        gemm = kind(weights, len(weights[0]), context.model_config.dtype)
        gemm.input = self._quantised_as_stock()
        check_quantiser(gemm.input, self.depth, context)
        return gemm

    def operands(self, gemm: Gemm, x: Input) -> tuple[Tensor, Tensor | None]:
        if not (torch.compiler.is_compiling() and isinstance(x, Tensor)):
            return gemm.input.unpack(x)
        if self.kernel.apply_input_quant:  # Inductor may fuse vLLM's own quantiser with what comes before it
            return gemm.input.unpack(x, self.kernel.quant_fp8)
        # Long prefills run without CUDA graphs, where a second op would cost more than stock's one.
        return x.reshape(-1, x.shape[-1]), None

    def _quantised_as_stock(self) -> InputFormat:
        """vLLM rounds the activations' scales up to powers of two for DeepGEMM. Our results stay closest if we do."""
        deep_gemm_kernel = getattr(self.kernel, "fallback", self.kernel)
        if not getattr(deep_gemm_kernel, "use_deep_gemm_e8m0", False):
            return PER_128
        return dataclasses.replace(
            PER_128, round_from=1 if deep_gemm_kernel is self.kernel else _FLASHINFER_TOKENS
        )

    def _gemm_class(self) -> type[BlockGemm] | None:
        if hasattr(getattr(self.kernel, "fallback", self.kernel), "use_deep_gemm_e8m0"):
            return BesideDeepGemm if all(map(binding.find, binding.group("deep_gemm"))) else None
        is_on_cutlass = binding.is_a(self.kernel, "CutlassFp8BlockLinearKernel") and binding.find(
            "cutlass_scaled_mm"
        )
        return BesideCutlass if is_on_cutlass else None

    def _accepted(self) -> InputFormat:
        if self.gemm is None:
            return super()._accepted()
        return PLAIN if getattr(self.layer, "requires_unquantized_input", False) else self.gemm.input
