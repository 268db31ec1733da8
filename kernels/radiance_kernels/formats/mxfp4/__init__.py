"""MXFP4 weights for FP8 activations with a scale for each token: packed on Hopper, and as stored elsewhere."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from radiance_kernels.common.launch import for_tma
from radiance_kernels.common.support import is_hopper
from radiance_kernels.formats.mxfp4 import layout, portable
from radiance_kernels.formats.mxfp4.layout import (
    Weights,
    dequantise,
    pack,
    rounded_to_span,
    unfoldable,
    unpackable,
)
from radiance_kernels.gemm.matrix import Matrix, Tiles, rows_from
from radiance_kernels.gemm.plans import Plan, Table

__all__ = [
    "Mxfp4",
    "Weights",
    "dequantise",
    "pack",
    "reads_packed",
    "rounded_to_span",
    "unfoldable",
    "unpackable",
]


def reads_packed(device: torch.device) -> bool:
    """Whether the GEMM takes packed weights on `device`. It takes the checkpoint's layout everywhere."""
    return is_hopper(device)


class Mxfp4(Matrix):
    """`rows` gives N where packing has padded it."""

    NAME, BITS, INPUT = "mxfp4", 4, {}
    PLANS = Table(Path(__file__).with_name("h100.json"))

    def __init__(self, weights: Weights, rows: int | None = None) -> None:
        layout.check(weights)
        super().__init__(len(weights.codes) if rows is None else rows, weights.depth, *weights)
        if not 0 <= len(weights.codes) - self.rows < (1 if weights.row_scale is None else layout.TILE_ROWS):
            raise ValueError(f"rows is {rows}, but the weights have {len(weights.codes)}")
        self.weights = weights

    @staticmethod
    def made_up(rows: int, depth: int, dtype: torch.dtype, device: torch.device | str) -> tuple[Tensor, ...]:
        codes = torch.randint(256, (rows, depth // 2), dtype=torch.uint8, device=device)
        return codes, torch.randint(117, 122, (rows, depth // 32), dtype=torch.uint8, device=device)

    @classmethod
    def packed(cls, *tensors: Tensor) -> Matrix:
        return cls(pack(*tensors) if reads_packed(tensors[0].device) else Weights(*tensors), len(tensors[0]))

    def dequantise(self) -> Tensor:
        return dequantise(self.weights)[: self.rows]

    def has_pipeline(self) -> bool:
        return self.weights.row_scale is not None and reads_packed(self.device)

    def tiles(self) -> Tiles:
        if self.weights.row_scale is not None:
            raise ValueError(
                f"packed weights need the kernel for Hopper cards, and these are on {self.device}"
            )
        return Tiles(rows_from, portable.decode, self.weights[:2], dtype=torch.bfloat16)

    def decoder(self, plan: Plan) -> Any:
        from radiance_kernels.formats.mxfp4 import hopper

        return hopper.decoder(plan, *self.tensors)

    def can_expand(self, dtype: torch.dtype) -> bool:
        return self.has_pipeline() and dtype == torch.bfloat16 and self.rows == len(self.weights.codes)

    def expanded(self, x: Tensor, scale: Any, bias: Tensor | None) -> Tensor:
        from radiance_kernels.formats.mxfp4 import expanded

        return expanded.multiply(for_tma(x), scale.flatten().contiguous().view(-1, 1), self.weights, bias)
