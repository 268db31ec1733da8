"""The three producers. Each is one kernel launch."""

from dataclasses import dataclass
from typing import Any

import torch

import radiance_kernels
from radiance_hooks import fired
from radiance_hooks.linears.inputs import Activation, InputFormat

HOOK = "fused_quant"


@dataclass(frozen=True)
class AddRms:
    written: InputFormat
    keeps_plain: bool  # a second consumer reads the unquantised values

    def produce(
        self, norm: Any, x: torch.Tensor, residual: torch.Tensor | None
    ) -> tuple[Activation, torch.Tensor]:
        fired(HOOK, site="add_rms")
        inputs, options = (x, residual, norm.weight, norm.variance_epsilon), self.written.options
        if self.keeps_plain:
            q, scale, new_residual, plain = radiance_kernels.add_rms_quant_y(*inputs, **options)
            return self.written.carry(q, scale, x.dtype, plain), new_residual
        q, scale, new_residual = radiance_kernels.add_rms_quant(*inputs, **options)
        return self.written.carry(q, scale, x.dtype), new_residual


@dataclass(frozen=True)
class SiluMul:
    written: InputFormat

    def produce(self, gate_up: torch.Tensor) -> Activation:
        fired(HOOK, site="silu")
        q, scale = radiance_kernels.silu_mul_quant(gate_up, **self.written.options)
        return self.written.carry(q, scale, gate_up.dtype)


@dataclass(frozen=True)
class GdnNorm:
    written: InputFormat
    eps: float
    activation: str

    def produce(self, x: torch.Tensor, z: torch.Tensor, weight: torch.Tensor) -> Activation:
        fired(HOOK, site="gdn")
        q, scale = radiance_kernels.gdn_norm_quant(
            x, z, weight, self.eps, self.activation, **self.written.options
        )
        return self.written.carry(q, scale, x.dtype)
