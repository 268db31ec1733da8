"""The post-load step, and the producer that it leaves on a layer that qualifies."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.model_executor.models.qwen3_next import Qwen3NextAttention

import radiance_kernels
from radiance_hooks import LoadContext, fired
from radiance_hooks.hooks.fp8_input import Activation, Scheme, scheme_for

HOOK = "attn_quant"


@dataclass(frozen=True)
class OutputGate:
    scheme: Scheme

    def produce(self, x: torch.Tensor, gate: torch.Tensor) -> Activation:
        fired(HOOK, site="gate")
        q, scale = radiance_kernels.gate_mul_quant(x, gate, group_size=self.scheme.group_size)
        return self.scheme.carry(q, scale, x.dtype)


def output_gate(layer: Any, context: LoadContext) -> str | None:
    if type(layer).forward is not Qwen3NextAttention.forward:
        return f"{type(layer).__name__} has a forward pass of its own"
    if not layer.attn_output_gate:
        return "the attention has no output gate"
    scheme = scheme_for(HOOK, layer.o_proj, "o_proj", context)
    if isinstance(scheme, str):
        return scheme
    layer.radiance_gate = OutputGate(scheme)
    return None
