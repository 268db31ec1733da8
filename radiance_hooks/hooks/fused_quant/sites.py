"""The producers. Each is one kernel launch, which writes FP8 or, for a 16-bit GEMM of ours, 16 bits."""

from dataclasses import dataclass
from typing import Any

import torch

import radiance_kernels
from radiance_hooks import fired
from radiance_hooks.binding import names
from radiance_hooks.linears import all_reduce
from radiance_hooks.linears.inputs import PLAIN, Input, InputFormat

HOOK = "fused_quant"


def _rows(x: torch.Tensor) -> torch.Tensor:
    """Transformers' layers keep a leading axis for the batch."""
    return x if x.dim() == 2 else x.flatten(0, -2)


def _like(x: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return rows if x.dim() == 2 else rows.unflatten(0, x.shape[:-1])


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
            _rows(x),
            residual,
            norm.weight,
            norm.variance_epsilon,
            **options,
            **self.written.options(self.reader),
        )
        return self.written.carry(_like(x, q), scale, x.dtype, *plain), total

    def after_all_reduce(
        self, norm: Any, x: torch.Tensor, residual: torch.Tensor, linear: Any, stock: Any
    ) -> Any:
        """As `forward_fused` of vLLM's NVIDIA classes, which `stock` calls."""
        if names._norm_quant_key(linear) is not None:
            if all_reduce.is_fused_with_quantiser(x):
                return stock()
        elif all_reduce.is_fused_with_norm(x):
            _, normed, total = stock()
            if not self.written.dynamic:
                return None, normed, total
            fired(HOOK, site="after_all_reduce")
            quantised = self.written.carry(*self.written.quantise(normed), x.dtype, normed)
            return quantised, quantised, total
        normed, total = self.produce(norm, names.tensor_model_parallel_all_reduce(x), residual)
        return normed, normed, total


@dataclass(frozen=True)
class SiluMul:
    written: InputFormat

    def produce(self, gate_up: torch.Tensor) -> Input:
        fired(HOOK, site="silu")
        q, scale = radiance_kernels.silu_mul_quant(_rows(gate_up), **self.written.options())
        return self.written.carry(_like(gate_up, q), scale, gate_up.dtype)


@dataclass(frozen=True)
class GroupedConv:
    written: InputFormat  # The output format before a linear. After a linear, the convolution writes 16 bits.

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
