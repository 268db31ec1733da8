"""Quantised linears for the CPU. The FP8 ones are vLLM's CUTLASS classes with only the GEMM exchanged, so
each release keeps its own rules for quantised input."""

import contextlib
import os
from typing import Any

import torch
from vllm import _custom_ops
from vllm.model_executor.kernels import linear
from vllm.platforms import PlatformEnum

from radiance_hooks.binding import MissingName, names
from radiance_hooks.testing.quantise import dequantise_mxfp4


class _RunsAnywhere:
    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None


def _per_row() -> type:
    class Fp8Linear(_RunsAnywhere, names.CutlassFp8LinearKernel):
        def process_weights_after_loading(self, layer: Any) -> None:
            """No padding: this GEMM needs none, and 0.29 fails to pad a layer as narrow as a tiny `in_proj_ba`."""
            self.logical_output_size = layer.weight.shape[1]

    return Fp8Linear


def _in_blocks() -> type:
    if os.environ.get("VLLM_USE_DEEP_GEMM") == "1":
        return _as_with_deep_gemm()
    return type("BlockFp8Linear", (_RunsAnywhere, names.CutlassFp8BlockLinearKernel), {})


class TakesAnyLayer(_RunsAnywhere):
    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, None]:
        return True, None


def _mxfp4() -> type:
    class Mxfp4Linear(TakesAnyLayer, names.MxFp4LinearKernel):
        """W4A16: it expands the weights at every call."""

        def process_weights_after_loading(self, layer: Any) -> None:
            """The checkpoint's layout serves as it is."""

        def apply_weights(
            self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None
        ) -> torch.Tensor:
            return torch.nn.functional.linear(
                x, dequantise_mxfp4(layer.weight, layer.weight_scale).to(x.dtype), bias
            )

    return Mxfp4Linear


def _scaled_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    out_dtype: torch.dtype,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    width = a.shape[1]
    if scale_a.dim() == 2 and scale_b.dim() == 2 and scale_b.numel() not in (1, b.shape[1]):  # 128-blocks
        scale_a = scale_a.repeat_interleave(128, 1)[:, :width]
        scale_b = scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)[:width, : b.shape[1]]
    else:
        scale_a, scale_b = scale_a.reshape(-1, 1), scale_b.reshape(1, -1)
    product = (a.float() * scale_a) @ (b.float() * scale_b)
    return (product if bias is None else product + bias).to(out_dtype)


def _silu_and_mul_quant(out: torch.Tensor, gate_up: torch.Tensor, scale: torch.Tensor) -> None:
    gate, up = gate_up.chunk(2, dim=-1)
    out.copy_(((torch.nn.functional.silu(gate) * up).float() / scale).clamp(-448, 448))


def _static_quant(out: torch.Tensor, x: torch.Tensor, scale: torch.Tensor, group_shape: Any = None) -> None:
    out.copy_((x.float() / scale).clamp(-448, 448))


def _as_with_deep_gemm() -> type:
    """The class that a full install picks for block FP8 on Hopper. It takes no quantised input."""
    from vllm.utils import deep_gemm as library

    from radiance_kernels.producers.quantise import quantise_reference

    def fp8_gemm_nt(x: Any, weights: Any, out: torch.Tensor) -> None:
        out.copy_(_scaled_mm(x[0], weights[0].T, x[1], weights[1].T, out.dtype))

    class DeepGemmLinear(_RunsAnywhere, names.DeepGemmFp8BlockLinearKernel):
        can_implement = TakesAnyLayer.can_implement

        def __init__(self, config: Any) -> None:
            super().__init__(config)
            self.use_deep_gemm_e8m0 = True

    class FlashInferOrDeepGemmLinear(names.FlashInferFp8DeepGemmDynamicBlockLinearKernel):
        base_type = fallback_type = DeepGemmLinear

        def apply_block_scaled_mm(self, A: Any, B: Any, As: Any, Bs: Any) -> torch.Tensor:
            q, scale = quantise_reference(A, 128, round_from=32)
            return _scaled_mm(q, B.T, scale, Bs.T, A.dtype)

    library.fp8_gemm_nt = fp8_gemm_nt
    return FlashInferOrDeepGemmLinear


def register() -> None:
    # vLLM calls this op to give the parts of a fused weight one scale.
    vars(torch.ops._C)["static_scaled_fp8_quant"] = _static_quant
    vars(torch.ops._C)["silu_and_mul_quant"] = _silu_and_mul_quant  # ahead of a static FP8 `down_proj`
    _custom_ops.cutlass_scaled_mm = _scaled_mm
    for make, kind in ((_per_row, "fp8"), (_mxfp4, "mxfp4")):
        with contextlib.suppress(MissingName):  # a class that vLLM has renamed costs only its own format
            linear.register_linear_kernel(make(), PlatformEnum.OOT, kind)
    with contextlib.suppress(MissingName):  # 0.29 cannot register this kind
        linear._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.OOT] = [_in_blocks()]
