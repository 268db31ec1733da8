"""The producers. Each is one kernel launch, which writes FP8 or, for a 16-bit GEMM of ours, 16 bits."""

from dataclasses import dataclass
from typing import Any

import torch

import radiance_kernels
from radiance_hooks import fired
from radiance_hooks.linears.inputs import PLAIN, Input, InputFormat

HOOK = "fused_quant"


@dataclass(frozen=True)
class AddRms:
    written: InputFormat
    keeps_plain: bool  # a second consumer reads the unquantised values
    reader: Any = None
    offset: int = 1

    def produce(
        self, norm: Any, x: torch.Tensor, residual: torch.Tensor | None, terms: Any = None
    ) -> tuple[Input, torch.Tensor]:
        fired(HOOK, site="add_rms")
        options: dict[str, Any] = {"offset": self.offset, "keep": self.keeps_plain, "terms": terms}
        q, scale, total, *plain = radiance_kernels.add_rms_quant(
            x, residual, norm.weight, norm.variance_epsilon, **options, **self.written.options(self.reader)
        )
        return self.written.carry(q, scale, x.dtype, *plain), total


@dataclass(frozen=True)
class SiluMul:
    written: InputFormat

    def produce(self, gate_up: torch.Tensor) -> Input:
        fired(HOOK, site="silu")
        q, scale = radiance_kernels.silu_mul_quant(gate_up, **self.written.options())
        return self.written.carry(q, scale, gate_up.dtype)


@dataclass(frozen=True)
class GroupedConv:
    written: InputFormat  # ahead of a linear. Behind one it writes 16 bits.

    def produce(self, conv: Any, x: torch.Tensor, delta: torch.Tensor, side: int) -> Input:
        fired(HOOK, site="conv")
        written = PLAIN if side else self.written
        q, scale = radiance_kernels.grouped_conv_quant(
            x, delta, conv.base_kernel[side], conv.block_size, **written.options()
        )
        return written.carry(q, scale, x.dtype)


@dataclass(frozen=True)
class GdnNorm:
    written: InputFormat
    eps: float
    activation: str
    reader: Any = None

    def produce(self, x: torch.Tensor, z: torch.Tensor, weight: torch.Tensor) -> Input:
        fired(HOOK, site="gdn")
        q, scale = radiance_kernels.gdn_norm_quant(
            x, z, weight, self.eps, self.activation, **self.written.options(self.reader)
        )
        return self.written.carry(q, scale, x.dtype)
