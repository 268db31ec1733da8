"""BF16 weights in 12.2 bits, without loss, and the lookup of single rows for a tied embedding."""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from radiance_kernels.common.registry import define_op
from radiance_kernels.formats.packed_bf16 import portable
from radiance_kernels.formats.packed_bf16.layout import (
    BLOCK_COLUMNS,
    TILE_ROWS,
    Packed,
    TooManyExceptions,
    pack,
    unpack_reference,
    unpackable,
)
from radiance_kernels.formats.packed_bf16.portable import unpack
from radiance_kernels.gemm import expanded
from radiance_kernels.gemm.matrix import Matrix, Tiles
from radiance_kernels.gemm.plans import Plan, Table

__all__ = [
    "Packed",
    "PackedBf16",
    "TooManyExceptions",
    "pack",
    "packed_bf16_rows",
    "packed_bf16_rows_reference",
    "unpack",
    "unpackable",
]


class PackedBf16(Matrix):
    NAME, BITS = "packed_bf16", 12
    PLANS = Table(Path(__file__).with_name("h100.json"))

    def __init__(self, packed: Packed) -> None:
        super().__init__(packed.rows, packed.depth, packed.data)
        self.weights, self._parts = packed, packed.parts()

    @staticmethod
    def made_up(rows: int, depth: int, dtype: torch.dtype, device: torch.device | str) -> tuple[Tensor, ...]:
        return (torch.randn(rows, depth, dtype=torch.bfloat16, device=device).mul_(depth**-0.5),)

    @classmethod
    def packed(cls, *tensors: Tensor) -> Matrix:
        return cls(pack(tensors[0]))

    def check_type(self, dtype: torch.dtype) -> None:
        if dtype != torch.bfloat16:
            raise TypeError(f"the weights are torch.bfloat16, and so must the activations be, not {dtype}")

    def dequantise(self) -> Tensor:
        return unpack_reference(self.weights).double()

    def tiles(self) -> Tiles:
        parts = portable.for_decoding(self._parts, self.depth)
        return Tiles(
            portable.begin,
            portable.decode,
            parts,
            depths=(BLOCK_COLUMNS, BLOCK_COLUMNS),
            find_rest=portable.find_lists,
            bulk=self._parts[0],
            run=TILE_ROWS,
        )

    def decoder(self, plan: Plan) -> Any:
        from radiance_kernels.formats.packed_bf16 import hopper

        return hopper.decoder(plan, self._parts)

    def can_expand(self, dtype: torch.dtype) -> bool:
        return True

    def expanded(self, x: Tensor, scale: None, bias: Tensor | None) -> Tensor:
        return expanded.multiply(x, self.rows, functools.partial(unpack, self.weights), bias)


def packed_bf16_rows(ids: Tensor, packed: Packed) -> Tensor:
    """`weight[ids]`. An index outside the matrix reads the nearest row."""
    return _op(ids, *packed)


def packed_bf16_rows_reference(ids: Tensor, packed: Packed) -> Tensor:
    """The torch twin of `packed_bf16_rows`."""
    return unpack_reference(packed)[ids.clamp(0, packed.rows - 1)]


def _allocate(ids: Tensor, data: Tensor, rows: int, depth: int) -> Tensor:
    if ids.dtype not in (torch.int32, torch.int64) or ids.device != data.device:
        raise ValueError(f"ids must be int32 or int64 on {data.device}, not {ids.dtype} on {ids.device}")
    return data.new_empty((*ids.shape, depth), dtype=torch.bfloat16)


def _look_up(ids: Tensor, data: Tensor, rows: int, depth: int) -> Tensor:
    out = _allocate(ids, data, rows, depth)
    portable.gather(out, Packed(data, rows, depth), ids)
    return out


_op = define_op(
    "packed_bf16_rows(Tensor ids, Tensor data, int rows, int depth) -> Tensor", _look_up, _allocate
)
