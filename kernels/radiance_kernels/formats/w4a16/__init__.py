"""INT4, NVFP4 and MXFP4 weights in one layout, for 16-bit activations."""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from radiance_kernels.formats.w4a16 import layout, portable
from radiance_kernels.formats.w4a16.layout import Weights, dequantise
from radiance_kernels.formats.w4a16.packing import UnpackableError, pack_int4, pack_mxfp4, pack_nvfp4
from radiance_kernels.gemm import expanded, fragments
from radiance_kernels.gemm.matrix import Matrix, Tiles
from radiance_kernels.gemm.plans import Plan, Table

__all__ = [
    "Fp4",
    "Int4",
    "UnpackableError",
    "Weights",
    "dequantise",
    "matrix_of",
    "pack_int4",
    "pack_mxfp4",
    "pack_nvfp4",
]


class _FourBit(Matrix):
    BITS = 4

    def __init__(self, weights: Weights, rows: int | None = None) -> None:
        super().__init__(len(weights.codes) if rows is None else rows, weights.codes.shape[-1] * 8, *weights)
        self.weights = weights

    def check_type(self, dtype: torch.dtype) -> None:
        layout.check(self.weights, dtype)
        if not 0 <= len(self.weights.codes) - self.rows < layout.TILE_ROWS:
            raise ValueError(f"rows is {self.rows}, but the weights have {len(self.weights.codes)}")

    def dequantise(self) -> Tensor:
        return dequantise(self.weights)[: self.rows]

    def tiles(self) -> Tiles:
        planes, depths = portable.planes(self.weights), (max(self.weights.group, layout.TILE_DEPTH), 512)
        scale, codes, run = self.weights.row_scale, self.weights.codes, layout.TILE_ROWS
        tiles = Tiles(portable.begin, portable.decode, planes, scale, depths=depths, bulk=codes, run=run)
        return tiles._replace(in_fours=fragments.needs_fours(codes.device))

    def decoder(self, plan: Plan) -> Any:
        from radiance_kernels.formats.w4a16 import hopper

        return hopper.decoder(plan, self.weights)


class Int4(_FourBit):
    """Its plans are tuned with groups of 128."""

    NAME, PLANS = "int4", Table(Path(__file__).with_name("h100-int4.json"))

    @staticmethod
    def made_up(rows: int, depth: int, dtype: torch.dtype, device: torch.device | str) -> tuple[Tensor, ...]:
        codes = torch.randint(256, (rows, depth // 2), dtype=torch.uint8, device=device).view(torch.int32)
        scales = (0.5 + torch.rand(rows, depth // 128, device=device)) * depth**-0.5 / 5
        return codes, scales.to(dtype)

    @classmethod
    def packed(cls, *tensors: Tensor) -> Matrix:
        return cls(pack_int4(*tensors), len(tensors[0]))

    def can_expand(self, dtype: torch.dtype) -> bool:
        """FP4 cannot, because its scale for each row would round the weights or the result once more."""
        return not self.has_pipeline()

    def expanded(self, x: Tensor, scale: None, bias: Tensor | None) -> Tensor:
        return expanded.multiply(x, self.rows, functools.partial(expanded.decoded, self, x.dtype), bias)


class Fp4(_FourBit):
    """NVFP4, for which its plans are tuned, and MXFP4."""

    NAME, PLANS = "nvfp4", Table(Path(__file__).with_name("h100-fp4.json"))

    @staticmethod
    def made_up(rows: int, depth: int, dtype: torch.dtype, device: torch.device | str) -> tuple[Tensor, ...]:
        codes = torch.randint(256, (rows, depth // 2), dtype=torch.uint8, device=device)
        scales = (64 + 128 * torch.rand(rows, depth // 16, device=device)).to(torch.float8_e4m3fn)
        return codes, scales, torch.tensor(depth**-0.5 / 400, device=device)

    @classmethod
    def packed(cls, *tensors: Tensor) -> Matrix:
        return cls(pack_nvfp4(*tensors), len(tensors[0]))


def matrix_of(weights: Weights, rows: int | None = None) -> Matrix:
    """`rows` gives N where packing has padded it."""
    return (Int4 if weights.row_scale is None else Fp4)(weights, rows)
