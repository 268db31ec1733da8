"""Weight formats for test checkpoints, as compressed-tensors and Qwen's FP8 releases store them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Tensors = dict[str, torch.Tensor]
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
_BLOCKS = _FP8 | {"strategy": "block", "block_structure": [128, 128]}
_GROUPS = _FP8 | {"strategy": "group", "group_size": 128, "dynamic": True}


@dataclass(frozen=True)
class WeightFormat:
    layout: str
    weights: dict[str, Any]
    activations: dict[str, Any] | None
    quantise: Callable[[torch.Tensor], Tensors]

    def config(self, ignore: list[str]) -> dict[str, Any]:
        """The `quantization_config` of a checkpoint in this format."""
        group = {"targets": ["Linear"], "weights": self.weights, "input_activations": self.activations}
        return {
            "quant_method": "compressed-tensors",
            "format": self.layout,
            "quantization_status": "compressed",
            "ignore": ignore,
            "config_groups": {"all": group},
        }


class QwenFormat(WeightFormat):
    def config(self, ignore: list[str]) -> dict[str, Any]:
        """vLLM takes no patterns here: `ignore` must hold the full name of each 16-bit module."""
        return {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": self.weights["block_structure"],
            "modules_to_not_convert": ignore,
        }


def quantise_fp8(weight: torch.Tensor) -> Tensors:
    scale = weight.abs().amax(1, keepdim=True) / 448
    return {"weight": (weight / scale).to(torch.float8_e4m3fn), "weight_scale": scale}


def quantise_block_fp8(weight: torch.Tensor) -> Tensors:
    blocks = weight.unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    scale = blocks.abs().amax((1, 3), keepdim=True) / 448
    return {
        "weight": (blocks / scale).to(torch.float8_e4m3fn).view_as(weight),
        "weight_scale": scale[:, 0, :, 0],
    }


def quantise_qwen_fp8(weight: torch.Tensor) -> Tensors:
    """In spite of its name, `weight_scale_inv` multiplies the stored weight."""
    parts = quantise_block_fp8(weight)
    return {"weight": parts["weight"], "weight_scale_inv": parts["weight_scale"]}


def quantise_static_fp8(weight: torch.Tensor, largest: torch.Tensor | None = None) -> Tensors:
    """The input scale covers activations up to 13 to 19. It differs by layer, so that a mix-up shows."""
    scale = (weight.abs().amax() if largest is None else largest).reshape(1) / 448
    return {
        "weight": (weight / scale).to(torch.float8_e4m3fn),
        "weight_scale": scale,
        "input_scale": (16 + 3 * weight.sum().sin()).reshape(1) / 448,
    }


def quantise_mxfp4(weight: torch.Tensor) -> Tensors:
    groups = weight.unflatten(1, (-1, 32))
    exponent = groups.abs().amax(-1, keepdim=True).clamp_min(2.0**-120).log2().floor() - 2
    levels = torch.tensor(_E2M1, device=weight.device)
    magnitude = torch.bucketize((groups / exponent.exp2()).abs(), (levels[1:] + levels[:-1]) / 2)
    codes = (magnitude + 8 * (groups < 0)).flatten(1).byte()
    return {
        "weight_packed": codes[:, ::2] | codes[:, 1::2] << 4,
        "weight_scale": (exponent[..., 0] + 127).byte(),
    }


def dequantise_mxfp4(packed: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    codes = torch.stack((packed & 15, packed >> 4), -1).flatten(1).long()
    values = torch.tensor([*_E2M1, *(-level for level in _E2M1)], device=packed.device)[codes]
    return values * (scale.float() - 127).exp2().repeat_interleave(32, 1)


FORMATS = {
    "fp8": WeightFormat(
        "float-quantized",
        _FP8 | {"strategy": "channel"},
        _FP8 | {"strategy": "token", "dynamic": True},
        quantise_fp8,
    ),
    "static_fp8": WeightFormat(
        "float-quantized",
        _FP8 | {"strategy": "tensor"},
        _FP8 | {"strategy": "tensor", "dynamic": False},
        quantise_static_fp8,
    ),
    "block_fp8": WeightFormat("float-quantized", _BLOCKS, _GROUPS, quantise_block_fp8),
    "qwen_fp8": QwenFormat("fp8", _BLOCKS, _GROUPS, quantise_qwen_fp8),
    "mxfp4": WeightFormat(
        "mxfp4-pack-quantized",
        {"num_bits": 4, "type": "float", "symmetric": True, "strategy": "group", "group_size": 32},
        None,
        quantise_mxfp4,
    ),
}
