"""INT4, NVFP4 and experts in MXFP4 on the CPU, with 16-bit activations as on Hopper. Torch expands the weights.

A GPU's kernels repack the weights at load, so these do too: code that reads a loaded layer's tensors as if they
were the checkpoint's must fail here as well.
"""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear as project
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.experts.int4_emulation_moe import Int4EmulationTritonExperts
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.oracle import int_wna16, nvfp4
from vllm.model_executor.layers.fused_moe.oracle import mxfp4 as mxfp4_oracle
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_mxfp4 as mxfp4,
)
from vllm.model_executor.layers.quantization.utils import marlin_utils
from vllm.model_executor.parameter import permute_param_layout_
from vllm.platforms import PlatformEnum

from radiance_hooks.binding import MissingName, names
from radiance_hooks.testing.cpu.linears import TakesAnyLayer
from radiance_hooks.testing.cpu.moe import choose_backend, replace_everywhere
from radiance_hooks.testing.quantise import dequantise_mxfp4


def _nibbles(words: Tensor) -> Tensor:
    """The eight codes of each int32, lowest first, along the last dimension."""
    return (words[..., None] >> torch.arange(0, 32, 4) & 15).flatten(-2)


class Int4Linear(TakesAnyLayer):
    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    def process_weights_after_loading(self: Any, layer: Any) -> None:
        """GPTQ's tensors are the transposes of compressed-tensors'. Both end up with the outputs reversed."""
        by_row = functools.partial(permute_param_layout_, input_dim=1, output_dim=0)
        self._transform_param(layer, self.w_q_name, lambda codes: by_row(codes).data.flip(0))
        for name in self.w_s_name, self.w_zp_name if self.config.zero_points else None:
            self._transform_param(layer, name, by_row)

    def apply_weights(self: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        codes, scales = _nibbles(getattr(layer, self.w_q_name).flip(0)), getattr(layer, self.w_s_name)
        zero = _nibbles(getattr(layer, self.w_zp_name).T).T[..., None] if self.config.zero_points else 8
        groups = (codes.unflatten(1, (scales.shape[1], -1)) - zero) * scales[..., None]
        return project(x, groups.flatten(1), bias)


class Nvfp4Linear(TakesAnyLayer):
    @classmethod
    def executed_activation_key(cls, activation_quant_key: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        layer.weight.data.copy_(layer.weight.flip(0))

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        from radiance_kernels.loading.nvfp4 import nvfp4_dequant_reference

        weight = nvfp4_dequant_reference(layer.weight.flip(0), layer.weight_scale, layer.weight_global_scale)
        return project(x, weight.to(x.dtype), bias)


def _expand_nvfp4_experts(layer: Any, **parts: Any) -> list[Tensor]:
    """In place of the repacking for Marlin. It returns both matrices, each followed by its two scales."""
    from radiance_kernels.loading.nvfp4 import nvfp4_dequant_reference

    results = []
    for name in "w13", "w2":
        codes, *scales = (parts[name + suffix] for suffix in ("", "_scale", "_scale_2"))
        expanded = torch.stack([*map(nvfp4_dequant_reference, codes, *scales)])
        results += [expanded.to(layer.moe_config.in_dtype), *scales]
    return results


def _expand_mxfp4_experts(layer: Any) -> None:
    for name in "w13_weight", "w2_weight":
        codes, scales = getattr(layer, name), getattr(layer, f"{name}_scale")
        codes.data = torch.stack([*map(dequantise_mxfp4, codes, scales)]).to(layer.moe_config.in_dtype)


def _install_mxfp4_experts() -> None:
    mxfp4_oracle._validate_mxfp4_experts_config = lambda *_: None
    if hasattr(mxfp4, "MarlinExperts"):  # before 0.36 the method has a back end and a repacking of its own
        mxfp4.MarlinExperts, mxfp4.prepare_moe_fp4_layer_for_marlin = TritonExperts, _expand_mxfp4_experts
        mxfp4.make_mxfp4_moe_quant_config = lambda **_: FusedMoEQuantConfig.make()
        return

    def set_up(method: Any, layer: Any, *weights: Tensor) -> None:
        _expand_mxfp4_experts(layer)
        method._build_moe_kernel(layer)

    method = mxfp4.PackedMxfp4MoEMethod
    method._select_backend = lambda method: (mxfp4_oracle.Mxfp4MoeBackend.MARLIN, TritonExperts)
    method._setup_kernel, method.get_fused_moe_quant_config = set_up, lambda *_: FusedMoEQuantConfig.make()


def _ignore_gptq_zero_points() -> None:
    """A GPU's kernels ignore those of a symmetric checkpoint. vLLM's emulation would subtract the stored 7, not 8."""
    stock = int_wna16.convert_to_wna16_moe_kernel_format

    def convert(*args: Any, **kwargs: Any) -> Any:
        if getattr(kwargs.get("quant_config"), "is_sym", False):
            kwargs |= {"w13_qzeros": None, "w2_qzeros": None}
        return stock(*args, **kwargs)

    replace_everywhere(stock, convert)


def _in_the_scales_type(stock: Any) -> Any:
    """vLLM's emulation would expand the experts to bfloat16 in a float16 model too."""
    return lambda codes, scales, *args, **kwargs: stock(
        codes, scales, *args, output_dtype=scales.dtype, **kwargs
    )


def install() -> None:
    _ignore_gptq_zero_points()
    for name in "_unpack_and_dequant_int4_gptq", "_unpack_and_dequant_int4_awq":
        setattr(int_wna16, name, _in_the_scales_type(getattr(int_wna16, name)))
    # GPTQ calls this, whichever kernel it then takes.
    supported = marlin_utils.query_marlin_supported_quant_types
    marlin_utils.query_marlin_supported_quant_types = lambda has_zp=None, *_, **__: supported(
        has_zp, True, 90
    )
    with contextlib.suppress(MissingName):  # a class that vLLM has renamed costs only its own format
        int4 = type("Int4Linear", (Int4Linear, names.MPLinearKernel), {})
        linear.register_linear_kernel(int4, PlatformEnum.OOT, "mp")
    with contextlib.suppress(MissingName):
        fp4 = type("Nvfp4Linear", (Nvfp4Linear, names.NvFp4LinearKernel), {})
        linear.register_linear_kernel(fp4, PlatformEnum.OOT, "nvfp4")
        linear.MarlinNvFp4LinearKernel = fp4  # for weights-only layers vLLM takes this class by name

    choose_backend(
        int_wna16.select_wna16_moe_backend, int_wna16.WNA16MoEBackend.EMULATION, Int4EmulationTritonExperts
    )
    choose_backend(nvfp4.select_nvfp4_moe_backend, nvfp4.NvFp4MoeBackend.MARLIN, TritonExperts)
    nvfp4.prepare_nvfp4_moe_layer_for_marlin = _expand_nvfp4_experts
    nvfp4.nvfp4_w4a16_moe_quant_config = lambda **_: FusedMoEQuantConfig.make()
    _install_mxfp4_experts()
