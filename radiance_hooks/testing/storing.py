"""Turns a tiny model's 16-bit tensors into those that a quantised checkpoint stores, with their config."""

import re
from typing import Any

import torch

from radiance_hooks.testing.layouts import Layout
from radiance_hooks.testing.quantise import FORMATS, Tensors

Stored = tuple[Tensors, dict[str, Any]]  # and the `quantization_config`
_FUSED_PART = re.compile(r"\b([qkv]_proj|gate_proj|up_proj|in_proj_qkv|in_proj_z)$")


def experts_apart(tensors: Tensors) -> Tensors:
    """Quantised releases, and all of Qwen3-Next and Qwen3-MoE, store each expert by itself."""
    apart = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for name in tensors.keys() - apart.keys():
        prefix, _, kind = name.rpartition(".")
        parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
        for at, expert in enumerate(tensors[name]):
            for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                apart[f"{prefix}.{at}.{part}.weight"] = matrix.clone()
    return apart


def in_format(tensors: Tensors, weights: str, ignore: list[str]) -> Stored:
    """Every projection that `ignore` does not name gets the one format `weights`."""
    ignored = re.compile("|".join(pattern.removeprefix("re:") for pattern in ignore))
    stored: Tensors = {}
    for name, tensor in tensors.items():
        layer = name.removesuffix(".weight")
        if "proj" in layer and tensor.dim() == 2 and not ignored.match(layer):
            stored |= {f"{layer}.{k}": part for k, part in FORMATS[weights].quantise(tensor.float()).items()}
        else:
            stored[name] = tensor
    return stored, FORMATS[weights].config(_plain_modules(stored) if weights == "qwen_fp8" else ignore)


def _plain_modules(tensors: Tensors) -> list[str]:
    """The name of each module whose matrix is not quantised. A tied head has no tensor, but counts."""
    plain = (name for name, tensor in tensors.items() if tensor.dim() > 1 and tensor.dtype == torch.bfloat16)
    return sorted({"lm_head", *(name.removesuffix(".weight") for name in plain)})


def in_layout(tensors: Tensors, layout: Layout) -> Stored:
    from radiance_hooks.testing.four_bit import PACKERS  # it imports compressed-tensors

    matrices = {
        name.removesuffix(".weight"): tensor.float()
        for name, tensor in tensors.items()
        if tensor.dim() == 2 and "embed" not in name
    }
    modules = {layer: re.sub(r"(?<=\.experts)\..*", "", layer) for layer in matrices}
    largest: Tensors = {}  # the parts that vLLM fuses share their global scale
    for layer, matrix in matrices.items():
        fused = _FUSED_PART.sub("", layer)
        largest[fused] = torch.maximum(matrix.abs().amax(), largest.get(fused, torch.zeros(())))
    stored = dict(tensors)
    for layer, matrix in matrices.items():
        if packing := layout.packing_of(modules[layer]):
            del stored[f"{layer}.weight"]
            parts = PACKERS[packing](matrix, largest[_FUSED_PART.sub("", layer)])
            stored |= {f"{layer}.{name}": part for name, part in parts.items()}
    return stored, layout.config(sorted(set(modules.values())))
