"""The published INT4 and NVFP4 layouts of Qwen3.5: how each stores a module, and how its config says so.

Presets and tiny checkpoints share them. A module has its name in the checkpoint, and the routed experts of a
layer count as one module, `...mlp.experts`.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

Config = dict[str, Any]
Stored = Mapping[str, str | None]  # each module's packing, or None where it stays in 16 bits

GPTQ_GROUP, NVFP4_GROUP = 128, 16
AWQ_WEIGHTS: Config = {
    "num_bits": 4,
    "type": "int",
    "strategy": "group",
    "group_size": 32,
    "symmetric": False,
}
_MIXER = r"self_attn\.[qkvo]_proj|linear_attn\.(in_proj_(qkv|qkvz|z)|out_proj)"
_MLP, _ROUTED, _SHARED = r"mlp\.\w+_proj", r"mlp\.experts", r"mlp\.shared_expert\.\w+_proj"


@dataclass(frozen=True)
class Layout:
    packings: Mapping[str, str]  # by a pattern for the end of a module's name
    describe: Callable[[Stored], Config]

    def packing_of(self, module: str) -> str | None:
        """Every layout leaves the multi-token prediction (MTP) layer and the vision tower in 16 bits."""
        if module.startswith(("mtp.", "model.visual.")):
            return None
        return next((kind for end, kind in self.packings.items() if re.search(f"({end})$", module)), None)

    def config(self, modules: Iterable[str]) -> Config:
        """The `quantization_config` of a model with these linears and routed experts."""
        return self.describe({module: self.packing_of(module) for module in modules})


def _plain(stored: Stored) -> list[str]:
    return [module for module, packing in stored.items() if packing is None]


def _gptq(stored: Stored) -> Config:
    excluded: Config = {f"-:.*{part}.*": {} for part in ("attn", "shared_expert", "mtp", "visual")}
    settings = {"bits": 4, "group_size": GPTQ_GROUP, "sym": True, "desc_act": False}
    return {"quant_method": "gptq", **settings, "dynamic": excluded}


def _awq(stored: Stored) -> Config:
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "ignore": ["re:.*mtp.*", "re:.*visual.*", "re:.*conv1d$", *_plain(stored)],
        "config_groups": {"all": {"targets": ["Linear"], "weights": AWQ_WEIGHTS, "input_activations": None}},
    }


def _autoround(stored: Stored) -> Config:
    [stack] = {module.partition(".layers.")[0] + ".layers" for module, packing in stored.items() if packing}
    plain = (module for module in _plain(stored) if module.startswith(stack))
    return {
        "quant_method": "auto-round",
        "packing_format": "auto_round:auto_gptq",
        "bits": 4,
        "group_size": GPTQ_GROUP,
        "sym": True,
        "data_type": "int",
        "block_name_to_quantize": stack,
        "extra_config": {module: {"bits": 16, "data_type": "fp"} for module in plain},
    }


def _nvfp4_experts(stored: Stored) -> Config:
    if not any(stored.values()):
        raise ValueError("the layout nvfp4_experts needs a model with routed experts")
    parts = (re.match(r"model\..*\.(\w+_attn|shared_expert)", module) for module in _plain(stored))
    return _modelopt_nvfp4(sorted({f"{part[0]}*" for part in parts if part}))


def _nvfp4_all(stored: Stored) -> Config:
    return _modelopt_nvfp4(module for module in _plain(stored) if module.startswith("model."))


def _modelopt_nvfp4(plain: Iterable[str]) -> Config:
    numbers = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": NVFP4_GROUP}
    group = {"targets": ["Linear"], "weights": numbers, "input_activations": numbers}
    return {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "ignore": ["lm_head", "mtp*", "model.visual*", *plain],
        "config_groups": {"all": group},
    }


def _nvfp4_mixed(stored: Stored) -> Config:
    layers = {
        module: {"quant_algo": packing} | ({} if packing == "FP8" else {"group_size": NVFP4_GROUP})
        for module, packing in stored.items()
        if packing
    }
    return {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "ignore": ["mtp*"],
        "quantized_layers": layers,
    }


LAYOUTS = {
    "gptq": Layout({f"{_MLP}|{_ROUTED}": "gptq"}, _gptq),
    "awq": Layout({f"{_MIXER}|{_MLP}|{_ROUTED}": "awq"}, _awq),
    "autoround": Layout({f"{_MIXER}|{_MLP}|{_ROUTED}": "gptq"}, _autoround),
    "nvfp4_experts": Layout({_ROUTED: "NVFP4"}, _nvfp4_experts),
    "nvfp4_all": Layout({f"{_MIXER}|{_MLP}|{_ROUTED}|{_SHARED}": "NVFP4"}, _nvfp4_all),
    "nvfp4_mixed": Layout(
        {_MIXER: "FP8", f"{_MLP}|{_ROUTED}|{_SHARED}|lm_head": "W4A16_NVFP4"}, _nvfp4_mixed
    ),
}
