"""The `config.json` of each model that a preset imitates, for any number of layers and without quantisation."""

from collections.abc import Sequence
from typing import Any

Config = dict[str, Any]

VISION = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128}
INDEXER |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}


def _heads(query: int, key_value: int) -> Config:
    """A gated delta net (GDN) layer has two value heads for each query head of an attention layer."""
    return {
        "num_attention_heads": query,
        "num_key_value_heads": key_value,
        "linear_num_value_heads": 2 * query,
    }


def _experts(count: int, chosen: int, width: int) -> Config:
    return {
        "num_experts": count,
        "num_experts_per_tok": chosen,
        "moe_intermediate_size": width,
        "shared_expert_intermediate_size": width,
    }


QWEN_9B = {"hidden_size": 4096, "intermediate_size": 12288, **_heads(16, 4)}
QWEN_27B = {"hidden_size": 5120, "intermediate_size": 17408, **_heads(24, 4)}
QWEN_35B = {"hidden_size": 2048, **_heads(16, 2), **_experts(256, 8, 512)}
QWEN_122B = {"hidden_size": 3072, **_heads(32, 2), **_experts(256, 8, 1024)}
QWEN_397B = {"hidden_size": 4096, **_heads(32, 2), **_experts(512, 10, 1024)}
# The heads of the 35B-A3B, so that vLLM picks the same attention and GDN kernels.
QWEN_TINY = {"hidden_size": 512, "intermediate_size": 1024, **_heads(16, 2)}
_ROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}


def _hybrid(layers: int) -> Config:
    """What Qwen3.5 and Qwen3-Next have in common."""
    return {
        "eos_token_id": 2,
        "layer_types": ["linear_attention" if (at + 1) % 4 else "full_attention" for at in range(layers)],
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "mamba_ssm_dtype": "float32",
        "tie_word_embeddings": False,
        "max_position_embeddings": 262144,
    }


def qwen3_5(sizes: Config, layers: int) -> Config:
    stem, kind = ("Qwen3_5Moe", "qwen3_5_moe") if "num_experts" in sizes else ("Qwen3_5", "qwen3_5")
    text = {
        "model_type": f"{kind}_text",
        "mtp_num_hidden_layers": 1,
        "rope_parameters": _ROPE | {"mrope_section": [11, 11, 10], "mrope_interleaved": True},
        **_hybrid(layers),
        **sizes,
    }
    return {
        "architectures": [f"{stem}ForConditionalGeneration"],
        "model_type": kind,
        "tie_word_embeddings": False,
        "text_config": text,
        "vision_config": VISION | {"out_hidden_size": sizes["hidden_size"], "deepstack_visual_indexes": []},
    }


def qwen3_5_modules(text: Config) -> list[str]:
    """The linears and routed experts of the language model, as a multimodal checkpoint names them."""
    mlp = ["gate_proj", "up_proj", "down_proj"]
    if "num_experts" in text:
        mlp = ["gate", "experts", "shared_expert_gate", *(f"shared_expert.{name}" for name in mlp)]
    mixers = {
        "full_attention": [f"self_attn.{name}_proj" for name in "qkvo"],
        "linear_attention": [
            f"linear_attn.{name}"
            for name in ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj")
        ],
    }
    return ["lm_head"] + [
        f"model.language_model.layers.{at}.{name}"
        for at, kind in enumerate(text["layer_types"])
        for name in (*mixers[kind], *(f"mlp.{name}" for name in mlp))
    ]


def dflash(target: Config, layers: int, width: int, sources: Sequence[int], second: bool = True) -> Config:
    """A drafter for the `target`'s text config, which reads the outputs of its layers `sources`."""
    own = {
        "block_size": 8 if second else 16,
        "mask_token_id": target["vocab_size"] - 1,
        "target_layer_ids": list(sources),
    }
    config = {
        "architectures": ["DFlash2DraftModel" if second else "DFlashDraftModel"],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "intermediate_size": width,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "layer_types": ["sliding_attention" if second else "full_attention"] * layers,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7},
        "num_target_layers": target["num_hidden_layers"],
        "dflash_config": own,
        **{key: target[key] for key in ("hidden_size", "vocab_size", "max_position_embeddings")},
    }
    if second:
        own |= {"conv_group_size": 16, "conv_kernel_size": 2, "selector_rank": 256, "selector_top_k": 16}
        config |= {"is_causal": False, "use_sliding_window": True, "sliding_window": 2048}
    return config


def qwen3_next_80b(layers: int) -> Config:
    return {
        "architectures": ["Qwen3NextForCausalLM"],
        "model_type": "qwen3_next",
        "hidden_size": 2048,
        "norm_topk_prob": True,
        "rope_parameters": dict(_ROPE),
        **_hybrid(layers),
        **_heads(16, 2),
        **_experts(512, 10, 512),
    }


def flash_next(layers: int) -> Config:
    """Its n-gram table is cut to a hundredth, so that it fits beside the layers. A step reads as many rows of it."""
    hybrid = _hybrid(layers)
    return {
        "architectures": ["Qwen4ExpForCausalLM"],
        "model_type": "qwen4_exp_text",
        "hidden_size": 2560,
        "mtp_num_hidden_layers": 1,
        "output_gate_type": "sigmoid",
        "rope_parameters": _ROPE | {"mrope_section": [11, 11, 10], "mrope_interleaved": True},
        **{
            "ple_layer_ids": [2],
            "ple_embed_dim": 2560,
            "ngram_vocab_size_base": 200_000,
            "split_ngram_parts": 128,
        },
        **INDEXER,
        **hybrid | {"layer_types": [kind.replace("full", "indexed") for kind in hybrid["layer_types"]]},
        **_heads(24, 2),
        **_experts(512, 10, 640),
    }


def qwen3_8b(layers: int) -> Config:
    return {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40960,
    }


def qwen3_30b(layers: int, experts: int = 128) -> Config:
    return {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": experts,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    }


def llama_8b(layers: int) -> Config:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
    }
