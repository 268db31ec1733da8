"""Reads a tiny checkpoint back into float32, with the formats' own tools where they have one."""

import collections

import torch
from compressed_tensors.compressors.nvfp4.base import NVFP4PackedCompressor
from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, preset_name_to_scheme
from safetensors.torch import load_file

from radiance_hooks.testing.layouts import AWQ_WEIGHTS


def _matrix(parts):
    if "qweight" in parts:
        shape = len(parts["g_idx"]), parts["qweight"].shape[1]
        codes = unpack_from_int32(parts["qweight"], 4, shape, packed_dim=0)  # it subtracts the 8
        return (codes * parts["scales"].float()[parts["g_idx"]]).T
    if "weight_packed" in parts:
        scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**AWQ_WEIGHTS))
        return PackedQuantizationCompressor.decompress(parts, scheme)["weight"]
    if "weight_scale_2" in parts:
        renamed = {"weight_packed": parts["weight"], "weight_global_scale": 1 / parts["weight_scale_2"][None]}
        scheme = preset_name_to_scheme("NVFP4A16", ["Linear"])
        return NVFP4PackedCompressor.decompress(parts | renamed, scheme)["weight"]
    scale = torch.atleast_2d(parts.get("weight_scale_inv", parts.get("weight_scale")))
    for axis in 0, 1:
        scale = scale.repeat_interleave(parts["weight"].shape[axis] // scale.shape[axis], axis)
    return parts["weight"].float() * scale


def expanded(folder):
    """Every weight by its name in a 16-bit checkpoint, and the names of the layers that were quantised."""
    layers, weights, quantised = collections.defaultdict(dict), {}, []
    for name, tensor in load_file(folder / "model.safetensors").items():
        layer, _, part = name.rpartition(".")
        layers[layer][part] = tensor
    for layer, parts in layers.items():
        if any("scale" in part for part in parts):
            weights[f"{layer}.weight"] = _matrix(parts).float()
            quantised.append(layer)
        else:
            weights |= {f"{layer}.{part}": tensor.float() for part, tensor in parts.items()}
    return weights, quantised
