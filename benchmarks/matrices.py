"""Random weights in each format, with our GEMM and stock vLLM's bound to them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from radiance_kernels.formats import FORMATS
from radiance_kernels.gemm.bound import BoundGemm

Gemm = Callable[[Tensor, Any], Tensor]  # of activations and their scales, which are None for 16 bits


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device="cuda").to(dtype)


class Matrix:
    def __init__(self, form: str, rows: int, depth: int) -> None:
        self.source = FORMATS[form].made_up(rows, depth, torch.bfloat16, "cuda")
        self.ours = BoundGemm(FORMATS[form].packed(*self.source))

    @functools.cached_property
    def stock(self) -> Gemm:
        """The kernel that vLLM chooses on Hopper."""
        return _STOCK.get(self.ours.matrix.NAME, _cublas)(self)


def _cublas(matrix: Matrix) -> Gemm:
    return lambda x, _: torch.nn.functional.linear(x, *matrix.source)


def _deep_gemm(matrix: Matrix) -> Gemm:
    from vllm.utils.deep_gemm import fp8_gemm_nt

    def multiply(q: Tensor, scale: Tensor) -> Tensor:
        out = q.new_empty((len(q), matrix.ours.rows), dtype=torch.bfloat16)
        fp8_gemm_nt((q, scale), matrix.source, out)
        return out

    return multiply


def _cutlass(matrix: Matrix) -> Gemm:
    from vllm._custom_ops import cutlass_scaled_mm

    weight, by_row = matrix.source
    return lambda q, scale: cutlass_scaled_mm(q, weight.T, scale, by_row[:, None], torch.bfloat16)


def _machete(matrix: Matrix) -> Gemm:
    from vllm import _custom_ops
    from vllm.scalar_type import scalar_types

    codes, scales = matrix.source
    packed = _custom_ops.machete_prepack_B(codes.T, scales.dtype, scalar_types.uint4b8, scales.dtype)
    groups = {"b_group_scales": scales.T.contiguous(), "b_group_size": 128}
    return lambda x, _: _custom_ops.machete_mm(x, packed, scalar_types.uint4b8, **groups)


def _on_humming(kernel: Any, matrix: Matrix, *names: str) -> Any:
    """A layer as a checkpoint gives it to this kernel."""
    layer = torch.nn.Module()
    for name, part in zip(("weight", "weight_scale", *names), matrix.source, strict=True):
        layer.register_parameter(name, torch.nn.Parameter(part.clone(), requires_grad=False))
    sizes = {"input_size_per_partition": matrix.ours.depth, "output_partition_sizes": [matrix.ours.rows]}
    vars(layer).update(sizes, params_dtype=torch.bfloat16, has_bias=False)
    kernel.process_weights_after_loading(layer)
    return layer


def _humming_mxfp4(matrix: Matrix) -> Gemm:
    from vllm.model_executor.kernels.linear.mxfp4.base import MxFp4LinearLayerConfig
    from vllm.model_executor.kernels.linear.mxfp4.humming import HummingMxFp4LinearKernel
    from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp4Dynamic

    from radiance_hooks.linears.mxfp4 import humming_gemm

    kernel = HummingMxFp4LinearKernel(MxFp4LinearLayerConfig(kMxfp4Dynamic))
    return functools.partial(humming_gemm, kernel, _on_humming(kernel, matrix))


def _humming_nvfp4(matrix: Matrix) -> Gemm:
    from vllm.model_executor.kernels.linear.nvfp4.base import NvFp4LinearLayerConfig
    from vllm.model_executor.kernels.linear.nvfp4.humming import HummingNvFp4LinearKernel

    kernel = HummingNvFp4LinearKernel(NvFp4LinearLayerConfig())
    layer = _on_humming(kernel, matrix, "weight_global_scale")
    return lambda x, _: kernel.apply_weights(layer, x)


_STOCK = {
    "block_fp8": _deep_gemm,
    "fp8": _cutlass,
    "mxfp4": _humming_mxfp4,
    "int4": _machete,
    "nvfp4": _humming_nvfp4,
}
