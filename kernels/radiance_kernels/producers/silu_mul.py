"""SiLU(gate) * up, fused with FP8 quantisation."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from radiance_kernels.common.arithmetic import round_to, round_to_reference, sigmoid, widen
from radiance_kernels.common.checks import check_activation
from radiance_kernels.common.launch import await_inputs, launch
from radiance_kernels.common.tiling import Shape
from radiance_kernels.producers.chunks import load_chunks
from radiance_kernels.producers.output import Output, Prepared, define_producer
from radiance_kernels.producers.quantise import store_quantised

_SHAPES = Shape(warps=32, vector=2), Shape(warps=32, vector=4)  # few tokens, many tokens


def silu_mul_quant(gate_up: Tensor, **output: Any) -> tuple[Any, ...]:
    """Quantise `silu(gate) * up`, where `gate_up` is [M, 2K] with the gate first. Returns `q, scale`."""
    return tuple(_produce(gate_up, Output(**output)))


def silu_mul_quant_reference(gate_up: Tensor, **output: Any) -> tuple[Any, ...]:
    """The torch twin of `silu_mul_quant`. It rounds after the SiLU and again after the product."""
    _check(gate_up)
    gate, up = gate_up.chunk(2, dim=1)
    product = torch.nn.functional.silu(gate.float()).to(up.dtype).float() * up
    return Output(**output).written(round_to_reference(product, up.dtype), gate_up)


@triton.jit
def _silu_mul_quant(
    q: tl.tensor,
    scales: tl.tensor,
    gate_up: tl.tensor,
    stride: tl.tensor,
    GROUP: tl.constexpr,
    ROUND_FROM: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    COUNT: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    first = tl.program_id(1) * (CHUNK * COUNT)
    columns = first + tl.arange(0, CHUNK)
    await_inputs(PDL)
    gates = load_chunks(gate_up + row * stride, columns, WIDTH, COUNT)
    ups = load_chunks(gate_up + row * stride + WIDTH, columns, WIDTH, COUNT)
    products: tl.tuple = ()
    for i in tl.static_range(COUNT):
        gate = widen(gates[i], PTX)
        silu = (gate * sigmoid(gate, PTX)).to(ups[i].dtype)
        if silu.dtype == tl.float16:  # the product may pass its range
            products += (round_to(widen(silu, PTX) * widen(ups[i], PTX), tl.float16, PTX),)
        else:
            products += (widen(silu * ups[i], PTX),)
    store_quantised(q, scales, row, first, products, WIDTH, GROUP, ROUND_FROM, PTX)


def _check(gate_up: Tensor) -> tuple[int, int]:
    tokens, both = check_activation("gate_up", gate_up)
    if both % 2:
        raise ValueError(f"gate_up must have an even width, not {both}")
    return tokens, both // 2


def _prepare(gate_up: Tensor, output: Output) -> Prepared:
    q, scale = output.empty(gate_up, _check(gate_up))

    def run() -> None:
        shapes = _SHAPES if output.needs_whole_rows else None
        launch(_silu_mul_quant, q, scale, gate_up, gate_up.stride(0), *output.constants, shapes=shapes)

    return [q, scale], run


_produce = define_producer("silu_mul_quant", "Tensor gate_up", _prepare)
