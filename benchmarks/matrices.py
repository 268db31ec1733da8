"""Random weights in each format, with our GEMM and stock vLLM's bound to them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from mxfp4_gemm import humming_kernel, random_weights
from torch import Tensor

from radiance_kernels.gemm import block_fp8, fp8, mxfp4, packed_bf16, plain, w4a16
from radiance_kernels.gemm.bound import BoundGemm
from radiance_kernels.gemm.plans import Table

Gemm = Callable[..., Tensor]  # of 16-bit activations, or of FP8 ones and their scales
BITS = {"block_fp8": 8, "fp8": 8, "mxfp4": 4, "int4": 4, "nvfp4": 4, "packed_bf16": 12, "bf16": 16}
WIDE = {"int4", "nvfp4", "packed_bf16", "bf16"}  # these take 16-bit activations


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device="cuda").to(dtype)


class Parts(NamedTuple):
    ours: BoundGemm
    table: Table
    make_stock: Callable[[], Gemm]


class Matrix:
    def __init__(self, form: str, rows: int, depth: int) -> None:
        self.ours, self.table, self._make_stock = _FORMATS[form](rows, depth)

    @functools.cached_property
    def stock(self) -> Gemm:
        """The kernel that vLLM chooses on Hopper."""
        return self._make_stock()


def _bytes(*shape: int, low: int = 0, high: int = 256) -> Tensor:
    return torch.randint(low, high, shape, dtype=torch.uint8, device="cuda")


def _scales(*shape: int, usual: float) -> Tensor:
    return (0.5 + torch.rand(shape, device="cuda")) * usual


def _block_fp8(rows: int, depth: int) -> Parts:
    weight = normal(rows, depth, dtype=torch.float8_e4m3fn)
    scales = _scales(rows // 128, depth // 128, usual=depth**-0.5)

    def deep_gemm(q: Tensor, scale: Tensor) -> Tensor:
        from vllm.utils.deep_gemm import fp8_gemm_nt

        out = q.new_empty((len(q), rows), dtype=torch.bfloat16)
        fp8_gemm_nt((q, scale), (weight, scales), out)
        return out

    ours = block_fp8.BlockFp8Gemm(weight, scales)
    return Parts(ours, ours.PLANS, lambda: deep_gemm)


def _fp8(rows: int, depth: int) -> Parts:
    weight, scales = normal(rows, depth, dtype=torch.float8_e4m3fn), _scales(rows, 1, usual=depth**-0.5)

    def cutlass(q: Tensor, scale: Tensor) -> Tensor:
        from vllm._custom_ops import cutlass_scaled_mm

        return cutlass_scaled_mm(q, weight.T, scale, scales, torch.bfloat16)

    ours = fp8.Fp8Gemm(weight, scales)
    return Parts(ours, ours.PLANS, lambda: cutlass)


def _mxfp4(rows: int, depth: int) -> Parts:
    weights = random_weights((rows, depth))

    def humming() -> Gemm:
        from radiance_hooks.linears.mxfp4 import humming_gemm

        return functools.partial(humming_gemm, *humming_kernel(weights))

    ours = mxfp4.Mxfp4Gemm(mxfp4.pack(*weights[:2]))
    return Parts(ours, ours.PLANS, humming)


def _int4(rows: int, depth: int) -> Parts:
    codes = _bytes(rows, depth // 2).view(torch.int32)
    scales = _scales(rows, depth // 128, usual=depth**-0.5 / 5).bfloat16()

    def machete() -> Gemm:
        from vllm import _custom_ops
        from vllm.scalar_type import scalar_types

        kind = scalar_types.uint4b8
        packed = _custom_ops.machete_prepack_B(codes.T, scales.dtype, kind, scales.dtype)
        groups = {"b_group_scales": scales.T.contiguous(), "b_group_size": 128}
        return functools.partial(_custom_ops.machete_mm, b_q=packed, b_type=kind, **groups)

    return Parts(w4a16.W4A16Gemm(w4a16.pack_int4(codes, scales)), w4a16.plans.INT4, machete)


def _nvfp4(rows: int, depth: int) -> Parts:
    codes, whole = _bytes(rows, depth // 2), torch.tensor(depth**-0.5 / 400, device="cuda")
    scales = _scales(rows, depth // 16, usual=128).to(torch.float8_e4m3fn)

    def humming() -> Gemm:
        from vllm.model_executor.kernels.linear.nvfp4.base import NvFp4LinearLayerConfig
        from vllm.model_executor.kernels.linear.nvfp4.humming import HummingNvFp4LinearKernel

        layer: Any = torch.nn.Module()
        layer.weight, layer.weight_scale, layer.weight_global_scale = (
            torch.nn.Parameter(part.clone(), requires_grad=False) for part in (codes, scales, whole)
        )
        sizes = {"input_size_per_partition": depth, "output_partition_sizes": [rows]}
        vars(layer).update(sizes, params_dtype=torch.bfloat16, has_bias=False)
        kernel = HummingNvFp4LinearKernel(NvFp4LinearLayerConfig())
        kernel.process_weights_after_loading(layer)
        return functools.partial(kernel.apply_weights, layer)

    return Parts(w4a16.W4A16Gemm(w4a16.pack_nvfp4(codes, scales, whole)), w4a16.plans.FP4, humming)


def _packed_bf16(rows: int, depth: int) -> Parts:
    weight = normal(rows, depth).mul_(depth**-0.5)
    ours = packed_bf16.PackedGemm(packed_bf16.pack(weight))
    return Parts(ours, ours.PLANS, lambda: functools.partial(torch.nn.functional.linear, weight=weight))


def _bf16(rows: int, depth: int) -> Parts:
    weight = normal(rows, depth).mul_(depth**-0.5)
    ours = plain.PlainGemm(weight)
    return Parts(ours, ours.PLANS, lambda: functools.partial(torch.nn.functional.linear, weight=weight))


_FORMATS = {
    "bf16": _bf16,
    "block_fp8": _block_fp8,
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "int4": _int4,
    "nvfp4": _nvfp4,
    "packed_bf16": _packed_bf16,
}
