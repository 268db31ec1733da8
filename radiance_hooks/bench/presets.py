"""Models that need no download: a real model's geometry, with random weights."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

Config = dict[str, Any]

_LOADER = (
    *("--load-format", "radiance_random"),
    *("--worker-extension-cls", "radiance_hooks.bench.random_weights.Extension"),
)
_MTP = ("--speculative-config", '{"method": "mtp", "num_speculative_tokens": 3}')
_QWEN_27B = {"hidden_size": 5120, "intermediate_size": 17408, "num_attention_heads": 24}
_QWEN_9B = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 16}


@dataclass(frozen=True)
class Preset:
    config: Callable[[int], Config]  # for a number of layers
    layers: int
    vocabulary: int
    arguments: tuple[str, ...] = ()

    def write(self, folder: Path, layers: int | None = None) -> tuple[str, ...]:
        """Write `config.json`, and return the arguments that vLLM needs beside the folder.

        With fewer layers the vocabulary shrinks in proportion, so that the head keeps its share of a step.
        """
        layers = layers or self.layers
        sizes = {"num_hidden_layers": layers, "vocab_size": self.vocabulary * layers // self.layers}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config(layers) | sizes | {"dtype": "bfloat16"}))
        return *_LOADER, *self.arguments


def _quantisation(weights: str, ignore: list[str]) -> Config:
    from radiance_hooks.testing.quantise import FORMATS  # it imports torch

    return {} if weights == "bf16" else {"quantization_config": FORMATS[weights].config(ignore)}


def _qwen3_5(sizes: Config, weights: str, layers: int) -> Config:
    ignore = ["lm_head", "re:.*mtp.*", "re:.*conv1d"]
    if weights == "block_fp8":
        ignore.append("re:.*in_proj_(a|b|ba)$")  # narrower than a block
    return {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "eos_token_id": 2,
        "layer_types": ["linear_attention" if (at + 1) % 4 else "full_attention" for at in range(layers)],
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_value_heads": 2 * sizes["num_attention_heads"],
        "linear_num_key_heads": 16,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "mamba_ssm_dtype": "float32",
        "tie_word_embeddings": False,
        "mtp_num_hidden_layers": 1,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        **sizes,
        **_quantisation(weights, ignore),
    }


def _qwen3_moe(layers: int) -> Config:
    return {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 16,  # of the real 128, so that two arms fit. A token does the same work, a batch less.
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    }


def _llama_static_fp8(layers: int) -> Config:
    quantisation = _quantisation("fp8", ["lm_head"])
    scheme = quantisation["quantization_config"]["config_groups"]["all"]
    scheme["input_activations"] = scheme["input_activations"] | {"strategy": "tensor", "dynamic": False}
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
        **quantisation,
    }


PRESETS = {
    "27b-mxfp4": Preset(partial(_qwen3_5, _QWEN_27B, "mxfp4"), 64, 248320),
    "27b-mxfp4-mtp": Preset(partial(_qwen3_5, _QWEN_27B, "mxfp4"), 64, 248320, _MTP),
    "27b-fp8": Preset(partial(_qwen3_5, _QWEN_27B, "fp8"), 64, 248320),
    "27b-fp8-mtp": Preset(partial(_qwen3_5, _QWEN_27B, "fp8"), 64, 248320, _MTP),
    "27b-block-fp8": Preset(partial(_qwen3_5, _QWEN_27B, "block_fp8"), 64, 248320),
    "27b-bf16": Preset(partial(_qwen3_5, _QWEN_27B, "bf16"), 64, 248320),
    "9b-mxfp4": Preset(partial(_qwen3_5, _QWEN_9B, "mxfp4"), 32, 248320),
    "30b-a3b": Preset(_qwen3_moe, 48, 151936),
    "llama-8b-static-fp8": Preset(_llama_static_fp8, 32, 128256),
}
