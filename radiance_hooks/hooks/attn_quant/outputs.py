"""The producers that the forward wrapper calls, one for each kind of input that `o_proj` may take."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8StaticTensorSym, kNvfp4Dynamic

import radiance_kernels
from radiance_hooks import LoadContext, fired
from radiance_hooks.hooks.attn_quant import HOOK
from radiance_hooks.linears.inputs import InputFormat
from radiance_hooks.linears.producers import check_producer


def check_gate(written: InputFormat, width: int, context: LoadContext) -> None:
    check_producer(
        "gate_mul_quant", written, context, (width,), lambda draw, m: (draw(m, width), draw(m, width))
    )


@dataclass(frozen=True)
class OutputGate:
    written: InputFormat

    def produce(self, x: torch.Tensor, gate: torch.Tensor, o_proj: Any) -> QuantizedActivation:
        fired(HOOK, site="gate")
        q, scale = radiance_kernels.gate_mul_quant(x, gate, **self.written.options)
        return self.written.carry(q, scale, x.dtype)


class StaticGate:
    """The scale is read at each call, here and below, because reloading weights may replace it."""

    def produce(self, x: torch.Tensor, gate: torch.Tensor, o_proj: Any) -> QuantizedActivation:
        fired(HOOK, site="gate")
        q, scale = radiance_kernels.gate_mul_quant(x, gate, scale=o_proj.input_scale)
        return QuantizedActivation(q, scale, x.dtype, x.shape, kFp8StaticTensorSym)


class Nvfp4Gate:
    def produce(self, x: torch.Tensor, gate: torch.Tensor, o_proj: Any) -> QuantizedActivation:
        fired(HOOK, site="gate")
        packed, scales = radiance_kernels.gate_mul_quant(x, gate, global_scale=o_proj.input_global_scale_inv)
        return QuantizedActivation(packed, scales, x.dtype, x.shape, kNvfp4Dynamic)
