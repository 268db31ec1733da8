"""INT4 linears: GPTQ, AWQ, AutoRound and compressed-tensors."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from radiance_hooks.linears.four_bit import FourBit, FourBitGemm
from radiance_kernels.formats import w4a16


class Int4Gemm(FourBitGemm):
    NAME = "INT4"

    @staticmethod
    def layout(weights: Sequence[Tensor]) -> w4a16.Weights:
        codes, scales, *zeros = weights
        return w4a16.Weights(codes, scales, next(iter(zeros), None), None)


class Int4(FourBit):
    GEMM = Int4Gemm

    @classmethod
    def of(cls, layer: Any, kernel: Any) -> Self | None:
        codes = kernel.config.weight_type if hasattr(kernel, "w_q_name") else None
        return (
            cls(layer, kernel) if codes is not None and codes.size_bits == 4 and codes.is_integer() else None
        )

    @property
    def parameter_names(self) -> tuple[str, ...]:
        """A symmetric GPTQ checkpoint stores zero points too, which no kernel reads."""
        kernel = self.kernel
        return kernel.w_q_name, kernel.w_s_name, *([kernel.w_zp_name] if kernel.config.zero_points else [])

    def why_no_gemm(self) -> str | None:
        config = self.kernel.config
        if config.act_type not in (torch.bfloat16, torch.float16):
            return f"stock runs it with {config.act_type} activations"
        if config.weight_type.signed or config.weight_type.bias != (0 if config.zero_points else 8):
            return f"its codes are {config.weight_type} {'with' if config.zero_points else 'without'} zero points"
        if config.group_size != -1 and self.depth % config.group_size:
            return f"its groups of {config.group_size} do not divide its input width of {self.depth}"
        return None

    def pack(self, shard_scales: Tensor | None) -> tuple[w4a16.Weights, int]:
        """GPTQ's tensors are the transposes of compressed-tensors'."""
        stored: tuple[Any, ...] = self.weights
        by_row = [part.data.T if part.output_dim else part.data for part in stored]
        return w4a16.pack_int4(*by_row), len(by_row[0])
