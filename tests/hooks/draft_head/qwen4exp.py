"""A tiny BF16 Qwen4Exp checkpoint with an MTP layer."""

import json

import torch
from safetensors.torch import save_file

from radiance_hooks.testing.checkpoints import _write_tokenizer
from radiance_hooks.testing.fp4local import _qwen4exp


def write_qwen4exp(folder):
    """Its embeddings outweigh its layers, and its drafter starts from them, so that drafts are often right."""
    config, weights = _qwen4exp()
    hidden, streams = config["hidden_size"], config["hc_count"]
    tensors = {}
    for name, tensor in weights.items():
        if name.endswith("ngram_embedding.weight"):
            shards = enumerate(tensor.chunk(config["split_ngram_parts"]))
            tensors |= {name.replace(".weight", f".shard_{at}.weight"): shard for at, shard in shards}
        else:
            tensors[name] = tensor * 5 if name in ("model.embed_tokens.weight", "lm_head.weight") else tensor
    for source, copy in (("model.layers.3.", "mtp.layers.0."), ("model.hyper_conn", "mtp.hyper_conn")):
        tensors |= {name.replace(source, copy): t for name, t in weights.items() if name.startswith(source)}
    tensors |= {
        "mtp.fc_embedding.weight": torch.eye(hidden).bfloat16(),
        "mtp.fc_hidden.weight": 0.4 * torch.eye(hidden).roll(1, 0).bfloat16(),
        "mtp.pre_fc_norm_embedding.weight": torch.zeros(hidden).bfloat16(),
        "mtp.pre_fc_norm_hidden.weight": torch.zeros(hidden * streams).bfloat16(),
    }
    _write_tokenizer(folder, multimodal=False)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"mtp_num_hidden_layers": 1}))
    return folder
