"""Tiny checkpoints in the formats of FP4-Local: CSF scales and an NVFP4 PLE table."""

import functools
import itertools
import json
import random
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from radiance_hooks.formats.checkpoint.csf import CODECS
from radiance_hooks.formats.checkpoint.csf.codec import Array
from radiance_hooks.formats.checkpoint.folder import INDEX
from radiance_hooks.formats.checkpoint.ple import MARK
from radiance_hooks.formats.checkpoint.source import Stream, Weights
from radiance_hooks.formats.checkpoint.tensors import dtype_name
from radiance_hooks.testing import flash_next
from radiance_kernels.loading.nvfp4 import nvfp4_dequant_reference

Tensors = dict[str, torch.Tensor]


def random_scales(rng: np.random.Generator, rows: int, columns: int, outliers: float = 0.003) -> Array:
    """E4M3 bytes like real block scales: each row in a narrow range, with a few far outside it."""
    scales = rng.integers(90, 104, (rows, 1), np.uint8) + rng.integers(0, 16, (rows, columns), np.uint8)
    far = rng.random((rows, columns)) < outliers
    scales[far] = rng.integers(0, 64, far.sum())
    return scales


def random_table(rng: np.random.Generator, rows: int, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The packed codes and block scales of an NVFP4 matrix."""
    packed = torch.from_numpy(rng.integers(0, 256, (rows, width // 2), np.uint8))
    scales = torch.from_numpy(rng.integers(90, 120, (rows, width // 16), np.uint8))
    return packed, scales.view(torch.float8_e4m3fn)


def csf_parts(name: str, matrix: Array, encoding: str) -> Tensors:
    """The tensors that store the scale `name`."""
    codec = CODECS[encoding]
    arrays = zip(codec.parts, codec.encode(matrix), strict=True)
    return {f"{name}.{part}": torch.tensor(array) for part, array in arrays}


def nvfp4_table(
    name: str, shapes: Sequence[Sequence[int]], per_shard: bool = False
) -> tuple[Tensors, Tensors]:
    """A random PLE table with shards of these shapes: as NVFP4, and the same values as BF16."""
    rng = np.random.default_rng(0)
    packed: Tensors = {}
    plain, scales = {}, {}
    for index, (rows, width) in enumerate(shapes):
        shard = f"{name}.shard_{index}"
        codes, block_scale = random_table(rng, rows, width)
        scale = torch.tensor([7.3e-4 * (1 + index * per_shard)])
        scales[f"{shard if per_shard else name}.weight_scale_2"] = scale
        packed |= {f"{shard}.weight": codes, f"{shard}.weight_scale": block_scale}
        plain[f"{shard}.weight"] = nvfp4_dequant_reference(codes, block_scale, scale)
    return packed | scales, plain


def through_one_buffer(weights: Weights) -> Stream:
    """Yield each tensor from the same memory, as a streaming loader may, overwriting the one before."""
    items = list(weights)
    buffer = torch.empty(max(tensor.nbytes for _, tensor in items), dtype=torch.uint8)
    for name, tensor in items:
        yield name, buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        buffer.fill_(0xA5)


def with_csf(tensors: Tensors, encoding: str, flat: bool = False) -> Tensors:
    """`tensors` with the FP4 block scales that `encoding` can store compressed."""
    codec = CODECS[encoding]
    stored: Tensors = {}
    for name, tensor in tensors.items():
        is_scale = name.endswith(".weight_scale") and dtype_name(tensor) == codec.dtype and MARK not in name
        if is_scale and codec.fits(*tensor.shape):
            parts = csf_parts(name, tensor.view(torch.uint8).numpy(), encoding)
            stored |= {part: value.flatten() if flat else value for part, value in parts.items()}
        else:
            stored[name] = tensor
    return stored


def write_shards(folder: Path, tensors: Tensors, subfolder: str = "", count: int = 3) -> Path:
    """Deal the tensors out at random, so that parts of one scale lie in different files, and index them."""
    names = sorted(tensors)
    random.Random(0).shuffle(names)
    (folder / subfolder).mkdir(parents=True, exist_ok=True)
    weight_map: dict[str, str] = {}
    for index in range(count):
        file = Path(subfolder, f"model-{index + 1:05}-of-{count:05}.safetensors")
        save_file({name: tensors[name] for name in names[index::count]}, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(names[index::count], str(file))
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2))
    return folder


def write_fp4local(
    folder: Path,
    encoding: str | None = "csf",
    table: str = "nvfp4",
    *,
    subfolder: str = "tensors",
    flat: bool = False,
) -> Path:
    """Write a tiny Qwen4Exp checkpoint with NVFP4 experts, laid out as FP4-Local is. It has no tokenizer.

    `encoding` is None for plain scales. `table` is nvfp4 or nvfp4_per_shard, or bf16 or bf16_per_shard for
    the same values expanded. All variants hold the same weights.
    """
    config, dense = _qwen4exp()
    rng, tensors = np.random.default_rng(0), {}
    recipe: dict[str, Any] = {"quant_algo": "NVFP4", "group_size": 16}
    layers = {}
    for name, tensor in dense.items():
        if match := re.fullmatch(r"(.*\.experts)\.(\w+)_proj", name):
            layers[match[1]] = recipe | ({"weight_scale_encoding": encoding} if encoding else {})
            kinds = match[2].split("_")  # gate_up holds two
            for expert, kind in itertools.product(range(len(tensor)), kinds):
                layer, rows, width = (
                    f"{match[1]}.{expert}.{kind}_proj",
                    tensor.shape[1] // len(kinds),
                    tensor.shape[2],
                )
                scales = torch.from_numpy(random_scales(rng, rows, width // 16, outliers=0.02 * (expert % 2)))
                tensors[f"{layer}.weight"] = random_table(rng, rows, width)[0]
                tensors[f"{layer}.weight_scale"] = scales.view(torch.float8_e4m3fn)
                tensors |= {
                    f"{layer}.{leaf}": torch.tensor(1e-3) for leaf in ("weight_scale_2", "input_scale")
                }
        elif name.endswith(f"{MARK}weight"):
            shapes = [shard.shape for shard in tensor.chunk(config["split_ngram_parts"])]
            packed, plain = nvfp4_table(name.removesuffix(".weight"), shapes, table.endswith("per_shard"))
            tensors |= packed if table.startswith("nvfp4") else plain
            layers |= {name.removesuffix(".weight"): recipe} if table.startswith("nvfp4") else {}
        else:
            tensors[name] = tensor
    quantization = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    write_shards(folder, with_csf(tensors, encoding, flat) if encoding else tensors, subfolder)
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}, indent=2))
    return folder


@functools.cache
def _qwen4exp() -> tuple[dict[str, Any], Tensors]:
    """A config and BF16 weights. Its attention is dense: the sparse kind does not run on the CPU platform."""
    import transformers

    from radiance_hooks.testing.checkpoints import _DIMENSIONS, _EXPERTS

    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
    config = transformers.Qwen4ExpTextConfig(
        architectures=["Qwen4ExpForCausalLM"],
        dtype="bfloat16",
        vocab_size=257,
        eos_token_id=256,
        max_position_embeddings=2048,
        rope_parameters=rope | {"mrope_section": [2, 1, 1], "mrope_interleaved": True},
        **_DIMENSIONS | _EXPERTS | flash_next.SETTINGS,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        weights = transformers.Qwen4ExpForCausalLM(config).bfloat16().state_dict()
    fields = flash_next.with_dense_attention(json.loads(config.to_json_string()))
    return fields, {name: tensor for name, tensor in weights.items() if "indexer" not in name}
