"""NVFP4 linears: ModelOpt and compressed-tensors."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from radiance_hooks import binding
from radiance_hooks.linears.four_bit import FourBit, FourBitGemm
from radiance_hooks.linears.inputs import NVFP4
from radiance_kernels.formats import w4a16


class Nvfp4Gemm(FourBitGemm):
    NAME = "NVFP4"

    @staticmethod
    def layout(weights: Sequence[Tensor]) -> w4a16.Weights:
        codes, scales, row_scale = weights
        return w4a16.Weights(codes, scales, None, row_scale)


class Nvfp4(FourBit):
    GEMM, parameter_names = Nvfp4Gemm, ("weight", "weight_scale", "weight_row_scale")

    @classmethod
    def of(cls, layer: Any, kernel: Any) -> Self | None:
        """Goes by the kernel's class, since each of vLLM's kernels repacks and renames the tensors in its own way."""
        return cls(layer, kernel) if binding.is_a(kernel, "NvFp4LinearKernel") else None

    def why_no_gemm(self) -> str | None:
        has_input_scale = any(hasattr(self.layer, name) for name in ("input_scale", "input_global_scale"))
        if has_input_scale and self.kernel.executed_activation_key(NVFP4.key) is not None:
            return f"stock runs it with quantised activations, on {type(self.kernel).__name__}"
        return None

    def shard_scales(self) -> Tensor:
        """ModelOpt stores multipliers, and compressed-tensors divisors."""
        layer = self.layer
        scales = (
            layer.weight_scale_2.data
            if hasattr(layer, "weight_scale_2")
            else 1 / layer.weight_global_scale.data
        )
        return scales.repeat_interleave(torch.tensor(layer.logical_widths, device=scales.device))

    def suit_stock(self) -> None:
        """Marlin assumes that no scale is negative or NaN. vLLM's dummy scales have random signs."""
        scales = self.layer.weight_scale
        scales.data = (scales.data.view(torch.uint8) & 0x7F).clamp(max=0x7E).view(scales.dtype)

    def pack(self, shard_scales: Tensor | None) -> tuple[w4a16.Weights, int]:
        """Without `shard_scales`, every shard gets the one scale that stock keeps."""
        layer = self.layer
        scale = layer.weight_global_scale.data if shard_scales is None else shard_scales
        return w4a16.pack_nvfp4(layer.weight.data, layer.weight_scale.data, scale), len(layer.weight)
