"""The three producers. Each is one kernel launch."""

from dataclasses import dataclass
from typing import Any

import torch

import radiance_kernels
from radiance_hooks import fired
from radiance_hooks.hooks.fp8_input import Activation, Scheme

HOOK = "fused_quant"


@dataclass(frozen=True)
class AddRms:
    scheme: Scheme
    keeps_plain: bool  # a second consumer reads the unquantised values

    def produce(
        self, norm: Any, x: torch.Tensor, residual: torch.Tensor | None
    ) -> tuple[Activation, torch.Tensor]:
        fired(HOOK, site="add_rms")
        inputs, group_size = (x, residual, norm.weight, norm.variance_epsilon), self.scheme.group_size
        if self.keeps_plain:
            q, scale, new_residual, plain = radiance_kernels.add_rms_quant_y(*inputs, group_size=group_size)
            return self.scheme.carry(q, scale, x.dtype, plain), new_residual
        q, scale, new_residual = radiance_kernels.add_rms_quant(*inputs, group_size=group_size)
        return self.scheme.carry(q, scale, x.dtype), new_residual


@dataclass(frozen=True)
class SiluMul:
    scheme: Scheme

    def produce(self, gate_up: torch.Tensor) -> Activation:
        fired(HOOK, site="silu")
        q, scale = radiance_kernels.silu_mul_quant(gate_up, group_size=self.scheme.group_size)
        return self.scheme.carry(q, scale, gate_up.dtype)


@dataclass(frozen=True)
class GdnNorm:
    scheme: Scheme
    eps: float
    activation: str

    def produce(self, x: torch.Tensor, z: torch.Tensor, weight: torch.Tensor) -> Activation:
        fired(HOOK, site="gdn")
        group_size = self.scheme.group_size
        q, scale = radiance_kernels.gdn_norm_quant(
            x, z, weight, self.eps, self.activation, group_size=group_size
        )
        return self.scheme.carry(q, scale, x.dtype)


def take_plain(linear: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A forward pre-hook for the consumer that cannot read the quantised values."""
    return (args[0].plain,) if isinstance(args[0], Activation) else args
