"""The producers. Each is one kernel launch, which writes FP8 or, for a 16-bit GEMM of ours, 16 bits.

A static scale is taken from the `reader` at each call, because reloading weights may replace it.
"""

from dataclasses import dataclass
from typing import Any

import torch

import radiance_kernels
from radiance_hooks import fired
from radiance_hooks.linears.inputs import STATIC, Input, InputFormat

HOOK = "fused_quant"


@dataclass(frozen=True)
class AddRms:
    written: InputFormat
    keeps_plain: bool  # a second consumer reads the unquantised values
    reader: Any = None
    offset: int = 1

    def produce(
        self, norm: Any, x: torch.Tensor, residual: torch.Tensor | None
    ) -> tuple[Input, torch.Tensor]:
        fired(HOOK, site="add_rms")
        inputs = x, residual, norm.weight, norm.variance_epsilon
        options: dict[str, Any] = self.written.options | {"offset": self.offset}
        if self.written == STATIC:
            scale = self.reader.input_scale
            q, new_residual, y = radiance_kernels.add_rms_static(
                *inputs, scale, self.keeps_plain, offset=self.offset
            )
            return self.written.carry(q, scale, x.dtype, y), new_residual
        if not self.written.dynamic:
            return radiance_kernels.add_rms_plain(*inputs, offset=self.offset)
        if self.keeps_plain:
            q, scale, new_residual, plain = radiance_kernels.add_rms_quant_y(*inputs, **options)
            return self.written.carry(q, scale, x.dtype, plain), new_residual
        q, scale, new_residual = radiance_kernels.add_rms_quant(*inputs, **options)
        return self.written.carry(q, scale, x.dtype), new_residual


@dataclass(frozen=True)
class SiluMul:
    written: InputFormat

    def produce(self, gate_up: torch.Tensor) -> Input:
        fired(HOOK, site="silu")
        if not self.written.dynamic:
            return radiance_kernels.silu_mul_plain(gate_up)
        q, scale = radiance_kernels.silu_mul_quant(gate_up, **self.written.options)
        return self.written.carry(q, scale, gate_up.dtype)


@dataclass(frozen=True)
class GroupedConv:
    written: InputFormat  # ahead of a linear. Behind one it writes 16 bits.

    def produce(self, conv: Any, x: torch.Tensor, delta: torch.Tensor, side: int) -> Input:
        fired(HOOK, site="conv")
        inputs = x, delta, conv.base_kernel[side], conv.block_size
        if side or not self.written.dynamic:
            return radiance_kernels.grouped_conv_plain(*inputs)
        return self.written.carry(
            *radiance_kernels.grouped_conv_quant(*inputs, **self.written.options), x.dtype
        )


@dataclass(frozen=True)
class GdnNorm:
    written: InputFormat
    eps: float
    activation: str
    reader: Any = None

    def produce(self, x: torch.Tensor, z: torch.Tensor, weight: torch.Tensor) -> Input:
        fired(HOOK, site="gdn")
        if self.written == STATIC:
            scale = self.reader.input_scale
            q = radiance_kernels.gdn_norm_static(x, z, weight, self.eps, self.activation, scale)
            return self.written.carry(q, scale, x.dtype)
        if not self.written.dynamic:
            return radiance_kernels.gdn_norm_plain(x, z, weight, self.eps, self.activation)
        q, scale = radiance_kernels.gdn_norm_quant(
            x, z, weight, self.eps, self.activation, **self.written.options
        )
        return self.written.carry(q, scale, x.dtype)
