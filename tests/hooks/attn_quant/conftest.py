"""Tiny checkpoints of compiled models that the forward wrapper does not cover."""

import json

import pytest

LAYERS = 3
_SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": LAYERS, "vocab_size": 257}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 512}
_FAMILIES = {  # AFMoE gates its attention; here all its layers are dense
    "Afmoe": {"num_dense_layers": LAYERS, "n_group": 1, "layer_types": ["full_attention"] * LAYERS},
    "Llama": {},
}


def _write(folder, family, weights):
    import torch
    import transformers
    from safetensors.torch import save_file

    from radiance_hooks.testing.quantise import FORMATS

    config = getattr(transformers, f"{family}Config")(
        **_SIZES, **_HEADS, **_FAMILIES[family], dtype="bfloat16"
    )
    config.architectures = [f"{family}ForCausalLM"]
    config.quantization_config = FORMATS[weights].config(["lm_head"])
    config.save_pretrained(folder)
    del config.quantization_config
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, blank in getattr(transformers, config.architectures[0])(config).state_dict().items():
        tensor = torch.randn(blank.shape, generator=generator)
        tensor = (
            1 + tensor / 10
            if blank.dim() == 1
            else tensor / (1 if "embed" in name else blank.shape[1] ** 0.5)
        )
        parts = FORMATS[weights].quantise(tensor) if "proj" in name else {"weight": tensor.bfloat16()}
        tensors |= {name.removesuffix("weight") + part: value for part, value in parts.items()}
    save_file(tensors, folder / "model.safetensors")


def _make_static(folder):
    import torch
    from safetensors.torch import load_file, save_file

    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["config_groups"]["all"]["input_activations"] |= {
        "strategy": "tensor",
        "dynamic": False,
    }
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    scaled = [name for name in tensors if name.endswith("weight_scale")]
    tensors |= {name.replace("weight_scale", "input_scale"): torch.tensor([0.03]) for name in scaled}
    save_file(tensors, folder / "model.safetensors")


@pytest.fixture
def checkpoint(tmp_path):
    """A function from a family (Afmoe, Llama or Qwen) and weights (fp8, block_fp8 or static) to a folder."""
    from radiance_hooks.testing.checkpoints import WIDE_HEADS, write_checkpoint

    def write(family, weights):
        stored = "fp8" if weights == "static" else weights
        folder = write_checkpoint(tmp_path / "model", stored, **WIDE_HEADS)  # also for its tokenizer
        if family != "Qwen":
            _write(folder, family, stored)
        if weights == "static":
            _make_static(folder)
        return folder

    return write
