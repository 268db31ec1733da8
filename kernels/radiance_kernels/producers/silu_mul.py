"""SiLU(gate) * up, fused with FP8 quantisation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from radiance_kernels.common.arithmetic import round_to, round_to_reference, sigmoid, widen
from radiance_kernels.common.checks import check_activation
from radiance_kernels.common.launch import await_inputs, launch
from radiance_kernels.common.registry import define_producer
from radiance_kernels.common.tiling import Shape
from radiance_kernels.producers.chunks import load_chunks
from radiance_kernels.producers.quantise import empty_quantised, quantise_reference, store_quantised

_SHAPES = Shape(warps=32, vector=2), Shape(warps=32, vector=4)  # few tokens, many tokens


def silu_mul_quant(
    gate_up: Tensor, *, group_size: int | None = None, round_from: int = 0
) -> tuple[Tensor, Tensor]:
    """Quantise `silu(gate) * up`, where `gate_up` is [M, 2K] with the gate first. Returns `q, scale`."""
    return _op(gate_up, group_size, round_from)


def silu_mul_quant_reference(
    gate_up: Tensor, *, group_size: int | None = None, round_from: int = 0
) -> tuple[Tensor, Tensor]:
    """The torch twin of `silu_mul_quant`."""
    return quantise_reference(_product(gate_up), group_size, round_from)


def silu_mul_plain(gate_up: Tensor) -> Tensor:
    """For a linear that takes 16 bits, in an eager model."""
    y = gate_up.new_empty(_check(gate_up))
    launch(_silu_mul_quant, y, None, gate_up, gate_up.stride(0), 0, 0, shapes=None)
    return y


def silu_mul_plain_reference(gate_up: Tensor) -> Tensor:
    """The torch twin of `silu_mul_plain`. It rounds after the SiLU and again after the product."""
    return _product(gate_up).to(gate_up.dtype)


def _product(gate_up: Tensor) -> Tensor:
    _check(gate_up)
    gate, up = gate_up.chunk(2, dim=1)
    return round_to_reference(torch.nn.functional.silu(gate.float()).to(up.dtype).float() * up, up.dtype)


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


def _allocate(gate_up: Tensor, group_size: int | None, round_from: int = 0) -> tuple[Tensor, Tensor]:
    return empty_quantised(gate_up, *_check(gate_up), group_size)


def _run(gate_up: Tensor, group_size: int | None, round_from: int = 0) -> tuple[Tensor, Tensor]:
    q, scale = _allocate(gate_up, group_size)
    launch(
        _silu_mul_quant,
        q,
        scale,
        gate_up,
        gate_up.stride(0),
        group_size or 0,
        round_from,
        shapes=None if group_size else _SHAPES,
    )
    return q, scale


_op = define_producer(
    "silu_mul_quant(Tensor gate_up, int? group_size, int round_from=0) -> (Tensor, Tensor)", _run, _allocate
)
