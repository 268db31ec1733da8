"""What a tiny Flash-Next checkpoint has beyond a Qwen3.5 one."""

import json
from pathlib import Path
from typing import Any

import torch

from radiance_hooks.testing.quantise import Tensors

SETTINGS = {
    **{"hc_lowrank": 32, "output_gate_type": "sigmoid"},
    **{"ple_layer_ids": [2], "heads_per_ngram": 2, "ngram_vocab_size_base": 200, "split_ngram_parts": 4},
    **{"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128},
    **{"indexer_budget": 2048, "indexer_compress_ratio": 4},
}


def with_dense_attention(config: dict[str, Any]) -> dict[str, Any]:
    """The sparse kind does not run on the CPU platform."""
    kinds = [kind.replace("indexed", "full") for kind in config["layer_types"]]
    return {key: value for key, value in config.items() if "indexer" not in key} | {"layer_types": kinds}


def as_served(folder: Path, drawn: Tensors, model: Any) -> Tensors:
    """Rewrites the config, splits the n-gram table, and gives the MTP layer this family's own inputs."""
    file = folder / "config.json"
    file.write_text(json.dumps(with_dense_attention(json.loads(file.read_text())), indent=2))
    built, tensors = model.state_dict(), Tensors()
    for name, tensor in drawn.items():
        if name.endswith("ngram_embedding.weight"):
            shards = enumerate(tensor.chunk(model.config.split_ngram_parts))
            tensors |= {name.replace(".weight", f".shard_{at}.weight"): part.clone() for at, part in shards}
        elif name in built and not built[name].is_floating_point():  # the constants of the n-grams' hashes
            tensors[name] = built[name]
        elif "indexer" not in name and name not in ("mtp.fc.weight", "mtp.norm.weight"):
            tensors[name] = tensor
        if name.startswith("model.hyper_conn"):
            tensors["mtp" + name.removeprefix("model")] = tensor.clone()
    tensors["mtp.fc_embedding.weight"], tensors["mtp.fc_hidden.weight"] = (
        drawn["mtp.fc.weight"].clone().chunk(2, 1)
    )
    streams = model.config.hidden_size * model.config.hc_count
    return tensors | {"mtp.pre_fc_norm_hidden.weight": torch.zeros(streams).bfloat16()}
