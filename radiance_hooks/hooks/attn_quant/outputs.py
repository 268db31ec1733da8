"""The producer ahead of `o_proj`, and its checks at load."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import radiance_kernels
from radiance_hooks import LoadContext, fired
from radiance_hooks.hooks.attn_quant import HOOK
from radiance_hooks.linears.inputs import Input, InputFormat
from radiance_hooks.linears.producers import check_producer
from radiance_hooks.toolkit import checks, numerics


def check_gate(written: InputFormat, width: int, context: LoadContext) -> None:
    check_producer(
        "gate_mul_quant", written, context, (width,), lambda draw, m: (draw(m, width), draw(m, width))
    )


@dataclass
class OutputGate:
    written: InputFormat
    gate: Tensor | None = None  # between the attention's projection and its `o_proj`

    def before_o_proj(self, o_proj: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        gate, self.gate = self.gate, None
        return args if gate is None else (self._produce(args[0], gate, o_proj),)

    def _produce(self, x: Tensor, gate: Tensor, o_proj: Any) -> Input:
        fired(HOOK, site="gate")
        q, scale = radiance_kernels.gate_mul_quant(x, gate, **self.written.options(o_proj))
        return self.written.carry(q, scale, x.dtype, shape=x.shape)


class StockGate:
    """What the attention's own forward pass hands to `o_proj`, for a made-up output and gate."""

    def __init__(self, layer: Any, width: int, context: LoadContext) -> None:
        draw, dtype = numerics.normal(context.vllm_config.device_config.device), context.model_config.dtype
        self._x, self._gate = draw(3, width).to(dtype), draw(3, width).to(dtype)
        self._layer, given = layer, []

        def note(x: Input) -> tuple[Input, None]:
            given.append(x)
            return x, None

        with checks.tentatively(layer):
            layer.qkv_proj.forward = lambda x: (x, None)
            layer._project_qkv_gate = lambda *_: (None, None, None, self._gate)
            layer.attn.forward = lambda *_: self._x.clone()
            layer.o_proj.forward = note
            layer(positions=None, hidden_states=self._x)
        [self._result] = given

    @property
    def is_quantised(self) -> bool:
        return not isinstance(self._result, Tensor)

    def check(self) -> None:
        """Compares vLLM's gate with the formula that our kernel is checked against. Raises `KernelError`."""

        def compare() -> None:
            with checks.beside(type(self._layer).__name__):
                numerics.compare(self._x.float() * torch.sigmoid(self._gate.float()), self._result, 0.01)

        checks.once("the output gate", checks.build_of(self._layer), compare)
