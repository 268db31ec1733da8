"""FP8 weights with a scale for each 128 x 128 block, as DeepGEMM reads them. Activations are FP8 in groups of 128."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from radiance_kernels.gemm.matrix import BLOCK, Stored
from radiance_kernels.gemm.ops import check_fp8_weight, check_scale, define_gemm, gemm_reference
from radiance_kernels.gemm.plans import Plan, Table


class BlockFp8(Stored):
    NAME, BITS, INPUT = "block_fp8", 8, {"group_size": BLOCK}
    PLANS = Table(Path(__file__).with_name("h100.json"))

    def __init__(self, weight: Tensor, scale: Tensor) -> None:
        check_fp8_weight(weight, BLOCK)
        check_scale("weight", scale, -(-len(weight) // BLOCK), weight.shape[1] // BLOCK)
        if scale.stride(1) != 1 and scale.shape[1] != 1:
            raise ValueError(
                f"the scale of weight must have a last stride of 1, not strides {scale.stride()}"
            )
        super().__init__(weight, scale)

    @staticmethod
    def made_up(rows: int, depth: int, dtype: torch.dtype, device: torch.device | str) -> tuple[Tensor, ...]:
        weight = torch.randn(rows, depth, dtype=dtype, device=device).to(torch.float8_e4m3fn)
        return weight, (0.5 + torch.rand(-(-rows // BLOCK), depth // BLOCK, device=device)) * depth**-0.5

    def decoder(self, plan: Plan) -> Any:
        from radiance_kernels.formats.block_fp8 import hopper

        return hopper.decoder(plan, *self.tensors)


def block_fp8_gemm(
    q: Tensor,
    scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """`(q * scale) @ (weight * weight_scale).T + bias`.

    `scale` is [M, K / 128], with any strides, and `weight_scale` [N / 128 rounded up, K / 128].
    """
    return _op(q, scale, bias, dtype, weight, weight_scale)


def block_fp8_gemm_reference(
    q: Tensor,
    scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """The torch twin of `block_fp8_gemm`, in float64."""
    return gemm_reference(BlockFp8(weight, weight_scale), q, scale, bias).to(dtype)


_op = define_gemm("block_fp8_gemm", "Tensor weight, Tensor weight_scale", BlockFp8)
