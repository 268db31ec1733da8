"""Models that need no download: a real model's geometry, with random weights."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from radiance_hooks import whole_file

Config = dict[str, Any]

_LOADER = (
    *("--load-format", "radiance_random"),
    *("--worker-extension-cls", "radiance_hooks.bench.random_weights.Extension"),
)
_MTP = ("--speculative-config", '{"method": "mtp", "num_speculative_tokens": 3}')
_TEXT_ONLY = ("--language-model-only",)  # with it, vLLM needs no processor files
_QWEN_27B = {"hidden_size": 5120, "intermediate_size": 17408, "num_attention_heads": 24}
_QWEN_9B = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 16}
_VISION = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
_VISION_LINEARS = ("attn.qkv", "attn.proj", "mlp.linear_fc1", "mlp.linear_fc2")
# The projections of a gated delta net (GDN) layer that a layout keeps in BF16.
_BA = ("in_proj_a", "in_proj_b")
_WHOLE_GDN = (*_BA, "in_proj_qkv", "in_proj_z", "out_proj")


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
        config = self.config(layers) | {"dtype": "bfloat16"}
        vocabulary = self.vocabulary * layers // self.layers
        text_config(config).update(num_hidden_layers=layers, vocab_size=vocabulary, dtype="bfloat16")
        whole_file.write(folder / "config.json", json.dumps(config))
        return *_LOADER, *self.arguments


def text_config(config: Config) -> Config:
    """The part that describes the language model."""
    return config.get("text_config", config)


def _quantisation(weights: str, ignore: list[str]) -> Config:
    from radiance_hooks.testing.quantise import FORMATS  # it imports torch

    return {} if weights == "bf16" else {"quantization_config": FORMATS[weights].config(ignore)}


def _plain_modules(weights: str, gdn: tuple[str, ...], layers: int) -> list[str]:
    """What stays in BF16. Only Qwen's own FP8 quantises the MTP layer, and it names each module in full."""
    gdn = "conv1d", *gdn
    if weights != "qwen_fp8":
        return ["lm_head", "re:.*mtp.*", "re:.*visual.*", *(rf"re:.*linear_attn\.{name}$" for name in gdn)]
    return [
        "lm_head",
        "mtp.fc",
        *(f"model.language_model.layers.{at}.linear_attn.{name}" for at in range(layers) for name in gdn),
        *(f"model.visual.blocks.{at}.{name}" for at in range(_VISION["depth"]) for name in _VISION_LINEARS),
        *(f"model.visual.merger.linear_fc{at}" for at in (1, 2)),
    ]


def _qwen3_5(sizes: Config, weights: str, plain_gdn: tuple[str, ...], layers: int) -> Config:
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    text = {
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
        "max_position_embeddings": 262144,
        "rope_parameters": rope | {"mrope_section": [11, 11, 10], "mrope_interleaved": True},
        **sizes,
    }
    return {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "tie_word_embeddings": False,
        "text_config": text,
        "vision_config": _VISION | {"out_hidden_size": sizes["hidden_size"], "deepstack_visual_indexes": []},
        **_quantisation(weights, _plain_modules(weights, plain_gdn, layers)),
    }


def _qwen3_block_fp8(layers: int) -> Config:
    return {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        **_quantisation("qwen_fp8", ["lm_head"]),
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
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
        **_quantisation("static_fp8", ["lm_head"]),
    }


def _27b(weights: str, plain_gdn: tuple[str, ...], *arguments: str) -> Preset:
    return Preset(partial(_qwen3_5, _QWEN_27B, weights, plain_gdn), 64, 248320, (*_TEXT_ONLY, *arguments))


PRESETS = {
    "27b-block-fp8": _27b("qwen_fp8", _BA),
    "27b-block-fp8-mtp": _27b("qwen_fp8", _BA, *_MTP),
    "27b-fp8": _27b("fp8", _BA),
    "27b-fp8-mtp": _27b("fp8", _BA, *_MTP),
    "27b-fp8-bf16-gdn": _27b("fp8", _WHOLE_GDN),
    "27b-mxfp4": _27b("mxfp4", ()),
    "27b-mxfp4-mtp": _27b("mxfp4", (), *_MTP),
    "27b-mxfp4-bf16-ba": _27b("mxfp4", _BA),
    "27b-bf16": _27b("bf16", ()),
    "9b-mxfp4": Preset(partial(_qwen3_5, _QWEN_9B, "mxfp4", ()), 32, 248320, _TEXT_ONLY),
    "qwen3-8b-block-fp8": Preset(_qwen3_block_fp8, 36, 151936),
    "30b-a3b": Preset(_qwen3_moe, 48, 151936),
    "llama-8b-static-fp8": Preset(_llama_static_fp8, 32, 128256),
}
