"""Packed BF16 weights times BF16 activations, and the lookup of single rows for a tied embedding."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from radiance_kernels.common.registry import define_op
from radiance_kernels.common.support import is_hopper
from radiance_kernels.gemm.bound import WideGemm
from radiance_kernels.gemm.checks import empty_result
from radiance_kernels.gemm.packed_bf16 import portable
from radiance_kernels.gemm.packed_bf16.layout import TILE_ROWS, Packed, unpack_reference
from radiance_kernels.gemm.plans import Plan, Table

_SCRATCH_WEIGHTS = 1 << 27  # 256 MiB, where a whole output head would take gigabytes


class PackedGemm(WideGemm):
    """For many tokens, it may unpack the weights into scratch memory and multiply with torch."""

    PLANS = Table(Path(__file__).with_name("h100.json"))
    PORTABLE_BUCKETS = (*portable.TOKEN_BUCKETS, portable.MOST_TOKENS + 1)

    def __init__(self, packed: Packed) -> None:
        super().__init__(packed.rows, packed.depth, torch.bfloat16, packed.data.device)
        self._packed, self._parts = packed, packed.parts()
        if is_hopper(packed.data.device):
            self.use_pipeline(self.PLANS.rows_for(packed.rows, packed.depth))

    def __call__(self, x: Tensor, bias: Tensor | None = None) -> Tensor:  # type: ignore[override]
        choice = self.choice(len(x))
        if len(x) <= portable.MOST_TOKENS if choice is None else not choice.expand:
            return super().__call__(x, bias)
        out = x.new_empty((len(x), self.rows))
        step = max(1, _SCRATCH_WEIGHTS // (self.depth * 16 * TILE_ROWS)) * 16 * TILE_ROWS
        for start in range(0, self.rows, step):
            rows = slice(start, start + step)
            if bias is None:
                torch.mm(x, portable.unpack(self._packed, rows).T, out=out[:, rows])
            else:  # into a strided result, addmm may round the product before it adds the bias
                out[:, rows] = torch.addmm(bias[rows], x, portable.unpack(self._packed, rows).T)
        return out

    def _decoder(self, plan: Plan) -> Any:
        from radiance_kernels.gemm.packed_bf16 import hopper

        return hopper.decoder(plan, self._parts)

    def _portable(self, out: Tensor, q: Tensor, scale: Tensor, bias: Tensor | None) -> None:
        portable.multiply(out, q, self._parts, bias)


def packed_bf16_gemm(x: Tensor, packed: Packed, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, as [M, N]."""
    return _gemm_op(x, packed.data, packed.rows, packed.depth, bias)


def packed_bf16_gemm_reference(x: Tensor, packed: Packed, bias: Tensor | None = None) -> Tensor:
    """The torch twin of `packed_bf16_gemm`, in float64."""
    product = x.double() @ unpack_reference(packed).double().T
    return (product if bias is None else product + bias).to(x.dtype)


def packed_bf16_rows(ids: Tensor, packed: Packed) -> Tensor:
    """`weight[ids]`. An index outside the matrix reads the nearest row."""
    return _rows_op(ids, *packed)


def packed_bf16_rows_reference(ids: Tensor, packed: Packed) -> Tensor:
    """The torch twin of `packed_bf16_rows`."""
    return unpack_reference(packed)[ids.clamp(0, packed.rows - 1)]


def _allocate_product(x: Tensor, data: Tensor, rows: int, depth: int, bias: Tensor | None) -> Tensor:
    if x.dtype != torch.bfloat16 or x.shape[1:] != (depth,):
        raise ValueError(f"x must be bfloat16 [M, {depth}], not {x.dtype} {list(x.shape)}")
    return empty_result(x, rows, bias, x.dtype, data)


def _multiply(x: Tensor, data: Tensor, rows: int, depth: int, bias: Tensor | None) -> Tensor:
    _allocate_product(x, data, rows, depth, bias)
    return PackedGemm(Packed(data, rows, depth))(x, bias if bias is None else bias.contiguous())


def _allocate_rows(ids: Tensor, data: Tensor, rows: int, depth: int) -> Tensor:
    if ids.dtype not in (torch.int32, torch.int64) or ids.device != data.device:
        raise ValueError(f"ids must be int32 or int64 on {data.device}, not {ids.dtype} on {ids.device}")
    return data.new_empty((*ids.shape, depth), dtype=torch.bfloat16)


def _look_up(ids: Tensor, data: Tensor, rows: int, depth: int) -> Tensor:
    out = _allocate_rows(ids, data, rows, depth)
    portable.gather(out, Packed(data, rows, depth), ids)
    return out


_gemm_op = define_op(
    "packed_bf16_gemm(Tensor x, Tensor data, int rows, int depth, Tensor? bias) -> Tensor",
    _multiply,
    _allocate_product,
)
_rows_op = define_op(
    "packed_bf16_rows(Tensor ids, Tensor data, int rows, int depth) -> Tensor", _look_up, _allocate_rows
)
