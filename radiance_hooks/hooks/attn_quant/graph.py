"""The patterns: attention's output, then a sigmoid gate or none, then the quantisation for `o_proj`.

They name no layer and no size, so one pattern covers a whole model.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch.fx import Node

from radiance_hooks.binding import names
from radiance_hooks.linears.inputs import NVFP4, PER_128, PER_TOKEN, STATIC, InputFormat
from radiance_hooks.toolkit.patterns import Pattern
from radiance_kernels import gate_mul_quant

_VIEWS = (torch.ops.aten.reshape.default, torch.ops.aten.view.default)


@dataclass(frozen=True)
class Quantiser:
    """`stock(y, scale)` is what the linear does to its input, and `fused(x, gate, scale)` our kernel."""

    written: InputFormat
    stock: Callable[..., Any]
    fused: Callable[..., Any]
    scale_shape: tuple[int, ...] | None = None  # None if the scheme takes no scale


def dynamic_fp8(quantise: Callable[..., Any], group_size: int | None) -> Quantiser:
    written = PER_128 if group_size else PER_TOKEN
    return Quantiser(written, quantise, lambda x, gate, _: gate_mul_quant(x, gate, group_size=group_size))


def static_fp8(quantise: Callable[..., Any], scale_shape: tuple[int, ...]) -> Quantiser:
    return Quantiser(
        STATIC,
        lambda y, scale: quantise(y, scale)[0],
        lambda x, gate, scale: gate_mul_quant(x, gate, scale=scale)[0],
        scale_shape,
    )


def nvfp4(scale_shape: tuple[int, ...]) -> Quantiser:
    return Quantiser(
        NVFP4,
        names.scaled_fp4_quant,
        lambda x, gate, scale: gate_mul_quant(x, gate, global_scale=scale),
        scale_shape,
    )


def patterns(
    quantiser: Quantiser, gated: bool, heads: tuple[int, int], dtype: torch.dtype, device: torch.device
) -> list[Pattern]:
    """`heads` is the number and size of the attention's heads."""
    inputs: dict[str, tuple[tuple[int, ...], torch.dtype]]
    inputs = dict.fromkeys(["x", "gate"] if gated else ["x"], ((5, 256), dtype))
    inputs |= {} if quantiser.scale_shape is None else {"scale": (quantiser.scale_shape, torch.float32)}

    def examples() -> list[Tensor]:
        return [torch.empty(shape, dtype=kind, device=device) for shape, kind in inputs.values()]

    def check(nodes: dict[str, Node]) -> bool:
        x, gate = (nodes[name].meta["val"] for name in ("x", "gate" if gated else "x"))
        alike = x.dim() == gate.dim() == 2 and x.shape[1] == gate.shape[1] and x.dtype == gate.dtype == dtype
        return alike and gate.stride(1) == 1 and _is_attention_output(nodes["x"], heads)

    searches: list[Callable[..., Any]] = [lambda x, gate, scale: quantiser.stock(x, scale)]
    if gated:
        searches = [
            lambda x, gate, scale: quantiser.stock(x * gate.sigmoid(), scale),
            lambda x, gate, scale: quantiser.stock(gate.sigmoid() * x, scale),
        ]
    fused = _taking(list(inputs), quantiser.fused)
    return [Pattern(_taking(list(inputs), search), fused, examples, check) for search in searches]


def quantised_by_attention(graph: torch.fx.Graph) -> int:
    """How many attention ops vLLM's own pass has made to quantise their output."""
    return sum(_is_attention(node) and node.kwargs.get("output_scale") is not None for node in graph.nodes)


def _is_attention(node: Any) -> bool:
    return (
        node.target is auto_functionalized
        and node.args[0] is torch.ops.vllm.unified_attention_with_output.default
    )


def _is_attention_output(node: Any, heads: tuple[int, int]) -> bool:
    """vLLM usually cuts the graph at attention, whose output then arrives as a [tokens, heads, size] input."""
    while node.target in _VIEWS:
        node = node.args[0]
    if node.op == "placeholder":
        return tuple(node.meta["val"].shape[1:]) == heads
    return bool(node.args) and isinstance(node.args[0], Node) and _is_attention(node.args[0])


def _taking(inputs: list[str], function: Callable[..., Any]) -> Callable[..., Any]:
    """`function(x, gate, scale)` with only the parameters `inputs`: the matcher reads inputs from a signature."""

    def call(*tensors: Tensor) -> Any:
        return function(*map(dict(zip(inputs, tensors, strict=True)).get, ("x", "gate", "scale")))

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in inputs]
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return call
