"""Packs a matrix as INT4 and NVFP4 checkpoints store it, with vLLM's and compressed-tensors' own tools."""

import torch
from compressed_tensors.compressors.nvfp4.base import NVFP4PackedCompressor
from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams

from radiance_hooks.testing.layouts import AWQ_WEIGHTS, GPTQ_GROUP, NVFP4_GROUP
from radiance_hooks.testing.quantise import Tensors, quantise_static_fp8

_NVFP4_LARGEST = 6 * 448  # the largest code times the largest scale of a group


def pack_gptq(weight: torch.Tensor, largest: torch.Tensor) -> Tensors:
    """Symmetric, without activation order. GPTQ stores each zero point less one, so 7 stands for 8."""
    from vllm.model_executor.layers.quantization.utils import quant_utils
    from vllm.scalar_type import scalar_types

    outputs, inputs = weight.shape
    _, codes, scales = quant_utils.gptq_quantize_weights(weight.T.half(), scalar_types.uint4b8, GPTQ_GROUP)
    return {
        "qweight": quant_utils.gptq_pack(codes, 4, inputs, outputs),
        "qzeros": quant_utils.pack_cols(torch.full(scales.shape, 7), 4, *scales.shape),
        "scales": scales,
        "g_idx": torch.arange(inputs, dtype=torch.int32) // GPTQ_GROUP,
    }


def pack_awq(weight: torch.Tensor, largest: torch.Tensor) -> Tensors:
    """With zero points, in compressed-tensors' layout."""
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**AWQ_WEIGHTS))
    groups = weight.bfloat16().unflatten(1, (-1, AWQ_WEIGHTS["group_size"]))
    scale, zero_point = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights)
    parts = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero_point}
    return PackedQuantizationCompressor.compress(parts, scheme)


def pack_nvfp4(weight: torch.Tensor, largest: torch.Tensor) -> Tensors:
    """Under ModelOpt's names. It stores the reciprocal of compressed-tensors' global scale."""
    scheme = preset_name_to_scheme("NVFP4A16", ["Linear"])
    groups, global_scale = weight.unflatten(1, (-1, NVFP4_GROUP)), (_NVFP4_LARGEST / largest).reshape(1)
    scale, _ = calculate_qparams(groups.amin(2), groups.amax(2), scheme.weights, global_scale)
    parts = {"weight": weight, "weight_scale": scale, "weight_global_scale": global_scale}
    packed = NVFP4PackedCompressor.compress(parts, scheme)
    return {
        "weight": packed["weight_packed"],
        "weight_scale": packed["weight_scale"],
        "weight_scale_2": 1 / global_scale[0],
    }


def pack_nvfp4_with_input_scale(weight: torch.Tensor, largest: torch.Tensor) -> Tensors:
    return pack_nvfp4(weight, largest) | {"input_scale": torch.tensor(16 / _NVFP4_LARGEST)}


def pack_modelopt_fp8(weight: torch.Tensor, largest: torch.Tensor) -> Tensors:
    return {name: part.squeeze() for name, part in quantise_static_fp8(weight, largest).items()}


# `largest` is the largest magnitude in all the matrices that vLLM fuses with this one.
PACKERS = {
    "gptq": pack_gptq,
    "awq": pack_awq,
    "NVFP4": pack_nvfp4_with_input_scale,
    "W4A16_NVFP4": pack_nvfp4,
    "FP8": pack_modelopt_fp8,
}
