"""INT4 linears: GPTQ, AWQ, AutoRound and compressed-tensors."""

import torch
from torch import Tensor
from vllm.model_executor.kernels.linear import MPLinearKernel
from vllm.scalar_type import scalar_types

from radiance_hooks.linears.four_bit import FourBit, Names
from radiance_kernels.gemm import w4a16


class Int4(FourBit):
    NAME = "INT4"

    @staticmethod
    def stock_class() -> type:
        return MPLinearKernel

    @property
    def names(self) -> Names:
        """A symmetric GPTQ checkpoint stores zero points too, which no kernel reads."""
        stock = self.stock
        return stock.w_q_name, stock.w_s_name, stock.w_zp_name if stock.config.zero_points else None, None

    def why_no_gemm(self) -> str | None:
        config = self.stock.config
        if config.act_type not in (torch.bfloat16, torch.float16):
            return f"stock runs it with {config.act_type} activations"
        if config.weight_type != (scalar_types.uint4 if config.zero_points else scalar_types.uint4b8):
            return f"its codes are {config.weight_type} {'with' if config.zero_points else 'without'} zero points"
        if config.group_size != -1 and self.depth % config.group_size:
            return f"its groups of {config.group_size} do not divide its input width of {self.depth}"
        return None

    def pack(self, shard_scales: Tensor | None) -> tuple[w4a16.Weights, int]:
        """GPTQ's tensors are the transposes of compressed-tensors'."""
        stored = [getattr(self.layer, name) for name in self.names if name is not None]
        by_row = [part.data.T if part.output_dim else part.data for part in stored]
        return w4a16.pack_int4(*by_row), len(by_row[0])

    def _has_four_bits(self) -> bool:
        return self.stock.config.weight_type.size_bits == 4 and self.stock.config.weight_type.is_integer()
