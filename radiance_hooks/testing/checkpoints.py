"""Tiny Qwen checkpoints with random weights. The hybrid ones have three GDN layers, one of attention, and MTP."""

import json
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from radiance_hooks.testing import flash_next, storing
from radiance_hooks.testing.layouts import LAYOUTS
from radiance_hooks.testing.quantise import FORMATS, Tensors

_VISION_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
_DIMENSIONS = {
    "hidden_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
# What block FP8 needs, and what the kernels of a GPU build are compiled for.
WIDE_HEADS = {"hidden_size": 256, "head_dim": 128, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
_EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 128,
}
# Quantised experts have a whole block of 128 on each of two ranks. Rounding noise changes the last expert that
# some tokens choose. With two experts a token that moves log-probabilities by up to 2; with eight it hardly shows.
WIDE_EXPERTS = {
    "num_experts": 16,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
}
_DENSE = "qwen3_5", "qwen3", "llama"
_WITHOUT_GDN = {"qwen3": "Qwen3", "qwen3_moe": "Qwen3Moe", "llama": "Llama"}


def write_checkpoint(
    folder: str | os.PathLike[str],
    weights: str = "bf16",
    *,
    family: str = "qwen3_5",
    multimodal: bool = False,
    quantise_ba: bool = True,
    quantise_mtp: bool | None = None,
    quantise_experts: bool = False,
    seed: int = 0,
    **config: Any,
) -> Path:
    """Write a checkpoint that vLLM serves, with its tokenizer, and return its folder.

    `weights` is bf16, fp8 (scales per channel and token), static_fp8 (per tensor), block_fp8, qwen_fp8 or
    mxfp4. qwen_fp8 has the blocks of block_fp8 in the layout of Qwen's releases, and is the only one whose
    MTP layer is quantised by default. Routed experts stay BF16 unless `quantise_experts` is set, which also
    selects `WIDE_HEADS` and `WIDE_EXPERTS`. `family` is qwen3_5, qwen3_5_moe, qwen3_next, flash_next,
    qwen3, qwen3_moe or llama.
    `multimodal` selects the `...ForConditionalGeneration` layout of real releases, with a vision tower.
    Further keywords go into the text config.

    `weights` may also name a 4-bit layout, which decides by itself what is quantised: gptq, awq,
    autoround, nvfp4_experts, nvfp4_all or nvfp4_mixed.
    """
    if weights not in (known := ("bf16", *FORMATS, *LAYOUTS)):
        raise ValueError(f"weights must be one of {', '.join(known)}, not {weights!r}")
    if multimodal and not family.startswith("qwen3_5"):
        raise ValueError(f"{family} has no multimodal layout")
    if quantise_experts and family in _DENSE:
        raise ValueError(f"quantise_experts needs a family with experts, and {family} is dense")
    quantise_experts = quantise_experts or (weights in LAYOUTS and family not in _DENSE)
    folder = Path(folder)
    tokenizer = _write_tokenizer(folder, multimodal)
    qwen, blocks = weights == "qwen_fp8", weights in ("block_fp8", "qwen_fp8")
    wide = WIDE_HEADS if blocks or weights in LAYOUTS else {}
    if qwen and family not in _DENSE:
        wide = wide | {"shared_expert_intermediate_size": 256}  # a whole block on each of two ranks
    wide = wide | (WIDE_HEADS | WIDE_EXPERTS if quantise_experts else {})
    model = _build_model(family, multimodal, tokenizer, _DIMENSIONS | wide | config)
    model.config.save_pretrained(folder)
    tensors = _random_weights(model, seed)
    if family == "flash_next":
        tensors = flash_next.as_served(folder, tensors, model)
    if quantise_experts or family in ("qwen3_next", "qwen3_moe"):
        tensors = storing.experts_apart(tensors)
    if multimodal:
        _write_processor_configs(folder)
    if weights in LAYOUTS:
        tensors, described = storing.in_layout(tensors, LAYOUTS[weights])
    elif weights != "bf16":
        ignore = [
            "lm_head",
            "re:.*conv1d",
            "re:.*visual.*",
            "re:.*mtp.fc.*",
            "re:.*hyper_conn.*",
            r"re:.*\.ple\..*",
            r"re:.*mlp\.gate$",
        ]
        ignore += ["re:.*shared_expert_gate", *([] if quantise_experts else [r"re:.*\.experts.*"])]
        ignore += [] if (qwen if quantise_mtp is None else quantise_mtp) else ["re:.*mtp.*"]
        ignore += [] if quantise_ba and not blocks else ["re:.*in_proj_(a|b|ba)$"]
        tensors, described = storing.in_format(tensors, weights, ignore)
    if weights != "bf16":
        stored = json.loads((folder / "config.json").read_text())
        stored["quantization_config"] = described
        (folder / "config.json").write_text(json.dumps(stored, indent=2))
    save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    return folder


def _write_tokenizer(folder: Path, multimodal: bool) -> Any:
    """Bytes as tokens: nothing to download, and a small vocabulary keeps the interpreted sampler quick."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({character: at for at, character in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise, eos_token="<|im_end|>")
    tokenizer.add_tokens(list(_VISION_TOKENS.values()) * multimodal, special_tokens=True)
    tokenizer.chat_template = "{% for m in messages %}{{m.role}}: {{m.content}}\n{% endfor %}assistant: "
    tokenizer.save_pretrained(folder)
    return tokenizer


def _build_model(family: str, multimodal: bool, tokenizer: Any, dimensions: dict[str, Any]) -> Any:
    stems = {
        "qwen3_5": "Qwen3_5",
        "qwen3_5_moe": "Qwen3_5Moe",
        "qwen3_next": "Qwen3Next",
        "flash_next": "Qwen4Exp",
    }
    if family in _WITHOUT_GDN:
        mlp = {"intermediate_size": 256} if family in _DENSE else _EXPERTS | {"norm_topk_prob": True}
        return _build_without_gdn(_WITHOUT_GDN[family], tokenizer, mlp | dimensions)
    if family not in stems:
        raise ValueError(f"family must be one of {', '.join([*stems, *_WITHOUT_GDN])}, not {family!r}")
    stem = stems[family]
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
    if family != "qwen3_next":
        eighth = dimensions["head_dim"] // 32
        rope |= {"mrope_section": [2 * eighth, eighth, eighth], "mrope_interleaved": True}
    text = {
        "vocab_size": len(tokenizer),
        "eos_token_id": tokenizer.eos_token_id,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"])
        * (dimensions["num_hidden_layers"] // 4),
        "max_position_embeddings": 2048,
        "rope_parameters": rope,
        "tie_word_embeddings": False,
        "num_nextn_predict_layers" if family == "qwen3_next" else "mtp_num_hidden_layers": 1,
        "mamba_ssm_dtype": "float32",
        "dtype": "bfloat16",
    }
    text |= flash_next.SETTINGS if family == "flash_next" else {}
    text |= {} if family in ("qwen3_5_moe", "flash_next") else {"intermediate_size": 256}
    text |= ({} if family == "qwen3_5" else _EXPERTS) | dimensions
    if multimodal:
        vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2}
        vision |= {"out_hidden_size": text["hidden_size"], "num_position_embeddings": 16}
        tokens = {key: tokenizer.convert_tokens_to_ids(token) for key, token in _VISION_TOKENS.items()}
        outer = {"dtype": "bfloat16", "tie_word_embeddings": text["tie_word_embeddings"], **tokens}
        config = getattr(transformers, f"{stem}Config")(text_config=text, vision_config=vision, **outer)
    else:
        config = getattr(transformers, stem + ("Config" if family == "qwen3_next" else "TextConfig"))(**text)
    config.architectures = [stem + ("ForConditionalGeneration" if multimodal else "ForCausalLM")]
    return getattr(transformers, config.architectures[0])(config)


def _build_without_gdn(stem: str, tokenizer: Any, dimensions: dict[str, Any]) -> Any:
    """It has attention in every layer, and neither a shared expert nor an MTP layer."""
    sizes = {key: size for key, size in dimensions.items() if not key.startswith(("linear_", "shared_"))}
    usual = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "dtype": "bfloat16"}
    usual |= {"max_position_embeddings": 2048}
    config = getattr(transformers, f"{stem}Config")(architectures=[f"{stem}ForCausalLM"], **usual | sizes)
    return getattr(transformers, f"{stem}ForCausalLM")(config)


def _random_weights(model: Any, seed: int) -> Tensors:
    """Scaled so that every tensor matters: the usual small initial weights would hide a wrong kernel."""
    hidden = model.config.get_text_config().hidden_size
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    hybrid = model.config.model_type not in _WITHOUT_GDN
    if hybrid:
        shapes |= {
            "mtp.layers.0." + n.partition(".layers.3.")[2]: s for n, s in shapes.items() if ".layers.3." in n
        }
        norms = "norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"
        shapes |= {f"mtp.{n}.weight": (hidden,) for n in norms} | {"mtp.fc.weight": (hidden, 2 * hidden)}
    if model.config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, shape in shapes.items():
        tensor = torch.randn(shape, generator=generator)
        if name.endswith("A_log"):  # a slow decay, so that the recurrent state counts
            tensor = tensor.uniform_(0.02, 0.5, generator=generator).log()
        elif tensor.dim() == 1:  # a hybrid model's other norms add the one themselves
            tensor = 0.1 * tensor + name.endswith("linear_attn.norm.weight" if hybrid else "norm.weight")
        elif "embed_tokens" not in name:
            gain = 3 if "lm_head" in name else 0.5 if "down_proj" in name or "out_proj" in name else 1
            tensor *= gain * (shape[-1] if ".experts." in name else tensor[0].numel()) ** -0.5
        tensors[name] = tensor.bfloat16()
    if hybrid:  # The drafter guesses from the next token's embedding, so only some drafts are accepted.
        tensors["mtp.fc.weight"] = (0.1 * tensors["mtp.fc.weight"] + torch.eye(hidden, 2 * hidden)).bfloat16()
    return tensors


def _write_processor_configs(folder: Path) -> None:
    shared = {
        "processor_class": "Qwen3VLProcessor",
        "size": {"shortest_edge": 32 * 32, "longest_edge": 128 * 128},
        "patch_size": 16,
        "temporal_patch_size": 2,
        "merge_size": 2,
    }
    for file, kind in (
        ("preprocessor_config.json", {"image_processor_type": "Qwen2VLImageProcessorFast"}),
        ("video_preprocessor_config.json", {"video_processor_type": "Qwen3VLVideoProcessor"}),
    ):
        (folder / file).write_text(json.dumps(shared | kind, indent=2))
