"""Tiny DFlash and DFlash2 drafters with random weights, for the checkpoints that `checkpoints` writes."""

import json
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from radiance_hooks.bench import geometries
from radiance_hooks.bench.presets import text_config

_RANK = 16  # of DFlash2's selector


def write_drafter(
    folder: str | os.PathLike[str], target: str | os.PathLike[str], kind: str = "dflash2", **config: Any
) -> dict[str, Any]:
    """Write a drafter for the checkpoint in `target`, and return vLLM's `speculative_config` for it.

    `kind` is dflash2, with 7 drafts, or dflash, with 15. Further keywords go into its config.
    """
    if kind not in ("dflash", "dflash2"):
        raise ValueError(f"kind must be dflash or dflash2, not {kind!r}")
    folder, text = Path(folder), text_config(json.loads(Path(target, "config.json").read_text()))
    text.setdefault("head_dim", text["hidden_size"] // text["num_attention_heads"])
    sizes = {key: text[key] for key in ("num_attention_heads", "num_key_value_heads", "head_dim")}
    config = geometries.dflash(text, 2, 256, (0, 2), kind == "dflash2") | sizes | config
    own = config["dflash_config"]
    own |= {"selector_rank": _RANK} if kind == "dflash2" else {}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, shape in _shapes(config).items():
        tensor = torch.randn(shape, generator=generator)
        tensors[name] = (1 + tensor / 10 if len(shape) == 1 else tensor * shape[-1] ** -0.5).bfloat16()
        if name.endswith("base_kernel"):
            tensors[name][:, 0] += 1
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return {"method": "dflash", "model": str(folder), "num_speculative_tokens": own["block_size"] - 1}


def _shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """Like the published ones, it has neither an embedding nor a head."""
    own, hidden = config["dflash_config"], config["hidden_size"]
    with torch.device("meta"):
        layers = transformers.Qwen3Model(transformers.Qwen3Config(**config)).state_dict()
    shapes = {name: tuple(tensor.shape) for name, tensor in layers.items() if "embed_tokens" not in name}
    shapes |= {"fc.weight": (hidden, hidden * len(own["target_layer_ids"])), "hidden_norm.weight": (hidden,)}
    if taps := own.get("conv_kernel_size"):
        for at in range(config["num_hidden_layers"]):
            for conv in f"layers.{at}.attention_conv", f"layers.{at}.mlp_conv":
                shapes[f"{conv}.base_kernel"] = 2, taps, hidden
                shapes[f"{conv}.kernel_projection.weight"] = (
                    2 * taps * hidden // own["conv_group_size"],
                    hidden,
                )
        shapes["candidate_selector.hidden_projection.weight"] = _RANK, hidden
        for side in "predecessor", "successor":
            shapes[f"candidate_selector.{side}_codebook"] = config["vocab_size"], _RANK
    return shapes
