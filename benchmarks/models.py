"""The `config.json` of each model that the benchmarks time."""

from typing import Any

from radiance_hooks.testing.quantise import FORMATS

Config = dict[str, Any]


def qwen_27b(weights: str, layers: int = 64) -> Config:
    """With fewer than 64 layers the vocabulary shrinks in proportion, so the head keeps its share of a step."""
    ignore = ["lm_head", "re:.*mtp.*", "re:.*conv1d"]
    if weights == "block_fp8":
        ignore.append("re:.*in_proj_(a|b|ba)$")  # narrower than a block
    return {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "dtype": "bfloat16",
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "vocab_size": 248320 * layers // 64,
        "eos_token_id": 2,
        "num_hidden_layers": layers,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4),
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_value_heads": 48,
        "linear_num_key_heads": 16,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "mamba_ssm_dtype": "float32",
        "tie_word_embeddings": False,
        "mtp_num_hidden_layers": 1,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    } | ({} if weights == "bf16" else {"quantization_config": FORMATS[weights].config(ignore)})


def qwen_9b(weights: str) -> Config:
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "vocab_size": 248320}
    return qwen_27b(weights, 32) | sizes | {"num_attention_heads": 16, "linear_num_value_heads": 32}


def qwen_30b_a3b(experts: int) -> Config:
    """The real model has 128 experts. With fewer a token does the same work, and a batch less."""
    return {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "dtype": "bfloat16",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": experts,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    }


def llama_8b_static_fp8(layers: int = 32) -> Config:
    """Llama-3.1-8B, with its vocabulary in proportion to the layers."""
    quantisation = FORMATS["fp8"].config(["lm_head"])
    scheme = quantisation["config_groups"]["all"]
    scheme["input_activations"] = scheme["input_activations"] | {"strategy": "tensor", "dynamic": False}
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "vocab_size": 128256 * layers // 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": layers,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
        "quantization_config": quantisation,
    }
