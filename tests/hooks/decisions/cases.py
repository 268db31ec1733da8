"""What the words in the table's first three columns stand for: a checkpoint, arguments and variables."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from radiance_hooks.testing.checkpoints import write_checkpoint
from radiance_hooks.testing.server import MTP, model_classes

HOOKS = ("fused_quant", "attn_quant", "gdn_decode", "gdn_merge", "mxfp4_w4a8", "fp8_gemm")
PROBES = Path(__file__).parents[2] / "serving" / "probes" / "hooks.toml"

# A family is a checkpoint's architecture, and the classes that vLLM builds for it.
FAMILIES = {
    "nvidia": ({}, model_classes("nvidia")),
    "amd": ({}, model_classes("amd")),
    "generic": ({}, model_classes("generic")),
    "vision": ({"multimodal": True}, (*model_classes("nvidia"), "--language-model-only")),
    "moe": ({"family": "qwen3_5_moe"}, model_classes("nvidia")),
    "experts": ({"family": "qwen3_5_moe", "quantise_experts": True}, model_classes("nvidia")),
    "next": ({"family": "qwen3_next"}, ()),
    "llama": ({}, ()),
}
EIGHT_DRAFTS = {"method": "mtp", "num_speculative_tokens": 8}
ARGUMENTS = {
    "lora": ("--enable-lora",),
    # vLLM cannot move weights off a CPU. Both offloaders are built, and neither finds a layer to move.
    "prefetch": ("--offload-group-size", "8"),
    "cpu_offload": ("--cpu-offload-gb", "1"),
    "float32": ("--dtype", "float32"),
    "dummy": ("--load-format", "dummy"),
    "float16": ("--dtype", "float16"),
    "float32_head": ("--hf-overrides", '{"head_dtype": "float32"}'),
    "bf16_state": ("--mamba-ssm-cache-dtype", "bfloat16"),
    "inductor_pdl": ("-cc", '{"inductor_compile_config": {"triton.enable_pdl": true}}'),
    "mtp": MTP,
    "unseen_setting": ("-cc", '{"new_trick": true}'),
    "no_verification": (
        *("--speculative-config", json.dumps(EIGHT_DRAFTS | {"prefill_skip_draft_verification": True})),
        *("--kv-transfer-config", '{"kv_connector": "DecodeBenchConnector", "kv_role": "kv_producer"}'),
    ),
    "8_drafts": ("--speculative-config", json.dumps(EIGHT_DRAFTS)),
}
VARIABLES = {
    "auto": {f"RADIANCE_HOOK_{hook.upper()}": "auto" for hook in HOOKS},
    "step_hooks": {"RADIANCE_HOOK_MOE_BLOCK": "1", "RADIANCE_HOOK_PREFILL_GRAPHS": "1"},
    "step_hooks_auto": {"RADIANCE_HOOK_MOE_BLOCK": "auto", "RADIANCE_HOOK_PREFILL_GRAPHS": "auto"},
    "moe_block_only": {f"RADIANCE_HOOK_{hook.upper()}": "0" for hook in HOOKS}
    | {"RADIANCE_HOOK_MOE_BLOCK": "1"},
    "packed": {"RADIANCE_HOOK_PACKED_BF16": "1"},
    "packed_llama_only": {"RADIANCE_HOOK_PACKED_BF16__MODEL_TYPES": "llama"},
    "draft_head": {"RADIANCE_HOOK_DRAFT_HEAD": "1"},
    "invariant": {"VLLM_BATCH_INVARIANT": "1"},
    "direct_reload": {"VLLM_RELOAD_MODE": "direct"},
    "fp8_linears": {"RADIANCE_HOOK_DRAFT_HEAD": "1", "RADIANCE_HOOK_DRAFT_HEAD__FP8_LINEARS": "1"},
    "deep_gemm": {"VLLM_USE_DEEP_GEMM": "1"},
    "no_fp8_gemm": {"RADIANCE_HOOK_FP8_GEMM": "0"},
    "wrong_kernels": {"RADIANCE_HOOKS_CONFIG": str(PROBES), "RADIANCE_HOOK_FIVE_PERCENT_OFF": "1"},
    "wrong_quantiser": {"RADIANCE_HOOKS_CONFIG": str(PROBES), "RADIANCE_HOOK_WRONG_QUANTISER": "1"},
    "required": {"RADIANCE_REQUIRE": "mxfp4_w4a8"},
    "named_kernel": {"VLLM_GDN_DECODE_KERNEL": "triton"},
    "cpu_offload": {"VLLM_WEIGHT_OFFLOADING_DISABLE_UVA": "1"},  # a unified address space needs a card
}
VARIABLES |= {
    f"odd_{oddity}": {
        "RADIANCE_HOOKS_CONFIG": str(PROBES),
        "RADIANCE_HOOK_ODD_BLOCK": "1",
        "RADIANCE_HOOK_ODD_BLOCK__ODDITY": oddity,
    }
    for oddity in ("bias", "scale", "forward_hook", "late_forward_hook", "routed_scale")
}
ROTATED = ("out_proj", "o_proj", "down_proj")


def prepare(folder, weights, family, settings):
    """Writes the checkpoint unless it is there, and returns the case as load_cases.py reads it."""
    if unknown := set(settings) - {*ARGUMENTS, *VARIABLES, "on", "compiled", "rotation"}:
        raise ValueError(f"the table names unknown settings: {unknown}")
    options, classes = FAMILIES[family]
    architecture = "qwen3_5" if family in ("nvidia", "amd", "generic") else family
    model = folder / "-".join([weights, architecture, *{"rotation"} & set(settings)])
    if not model.exists():
        stored, _, plain = weights.partition("-")
        write_checkpoint(model, stored, quantise_ba=plain != "ba", **options)
        if plain == "gdn":
            _restore_gdn(model, write_checkpoint(model / "bf16", **options))
        if family == "llama":
            _make_llama(model)
        if "rotation" in settings:
            _add_rotation(model)
    eager = "compiled" not in settings
    arguments = ["--model", str(model), *classes, *["--enforce-eager"] * eager]
    environment = {f"RADIANCE_HOOK_{hook.upper()}": "1" for hook in HOOKS}
    for setting in settings:
        arguments += ARGUMENTS.get(setting, ())
        environment |= VARIABLES.get(setting, {})
    return {"arguments": arguments, "environment": environment, "forward": eager}


def _read(model):
    tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    return json.loads((model / "config.json").read_text()), tensors


def _write(model, config, tensors):
    (model / "config.json").write_text(json.dumps(config))
    save_file(tensors, model / "model.safetensors")


def _restore_gdn(model, original):
    config, tensors = _read(model)
    config["quantization_config"]["ignore"].append("re:.*linear_attn.*")
    tensors = {name: tensor for name, tensor in tensors.items() if "linear_attn" not in name}
    _write(
        model, config, tensors | {name: t for name, t in _read(original)[1].items() if "linear_attn" in name}
    )


def _make_llama(model):
    """Keeps the one attention layer, without its output gate and its norms of queries and keys."""
    config, stored = _read(model)
    kept = ("hidden_size", "intermediate_size", "head_dim", "num_attention_heads", "num_key_value_heads")
    config = {key: config[key] for key in (*kept, "vocab_size", "dtype", "quantization_config")}
    config |= {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1}
    tensors = {}
    for name, tensor in stored.items():
        if name.startswith("mtp.") or "_norm." in name or ("layers." in name and "layers.3." not in name):
            continue
        is_gated = "q_proj" in name and len(tensor) > 1
        tensors[name.replace("layers.3.", "layers.0.")] = tensor.chunk(2)[0].clone() if is_gated else tensor
    _write(model, config, tensors)


def _add_rotation(model):
    """A dense matrix rotates the input of some linears. vLLM's Hadamard kernel would need a card."""
    config, tensors = _read(model)
    where = {"targets": [rf"re:(?!.*\.experts\.).*\.{name}$" for name in ROTATED], "location": "input"}
    scheme = {"type": "random-matrix", "head_dim": 32, "apply": [where]}
    config["quantization_config"]["transform_config"] = {"config_groups": {"r": scheme}}
    for layer in {name.rpartition(".")[0] for name in tensors if name.startswith("model.")}:
        if layer.rpartition(".")[2] in ROTATED and ".experts." not in layer:
            tensors[f"{layer}.r_input.weight"] = (32**0.5 * torch.eye(32).roll(1, 0)).bfloat16()
    _write(model, config, tensors)
