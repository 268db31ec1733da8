"""What kind of server a dry run has built, in the user's words."""

import collections
from typing import Any

from vllm.model_executor.layers.linear import LinearBase

from radiance_hooks.binding import compat
from radiance_hooks.linears import describe, experts

_FORMATS = {
    "Plain": "16-bit",
    "Fp8": "per-channel or static FP8",
    "BlockFp8": "block FP8",
    "Mxfp4": "MXFP4",
    "Int4": "INT4",
    "Nvfp4": "NVFP4",
    "PackedBf16": "packed BF16",
}


def of(model: Any, config: Any) -> dict[str, Any]:
    """Describes the server in phrases that follow "it has". `size` is layers times the hidden size squared."""
    text, parallel, speculative = (
        config.model_config.hf_text_config,
        config.parallel_config,
        config.speculative_config,
    )
    gpus = parallel.world_size * parallel.data_parallel_size
    drafter = speculative and {"mtp": "MTP", "dflash": "DFlash"}.get(speculative.method, speculative.method)
    return {
        "family": f"the model type {text.model_type.removesuffix('_text').removesuffix('_moe')}",
        "weights": f"{_main_format(model)} weights",
        "experts": f"{_format_of_experts(model) if config.model_config.is_moe else 'no'} experts",
        "drafter": f"drafts by {drafter}" if drafter else "no drafter",
        "gpus": "one GPU" if gpus == 1 else f"{gpus} GPUs",
        "drafts": f"{compat.verified_drafts(config)} drafts a step",
        "replayssm": "ReplaySSM on"
        if getattr(config.cache_config, "use_replayssm", False)
        else "ReplaySSM off",
        "images": "images on" if takes_images(config) else "text only",
        "size": getattr(text, "num_hidden_layers", 1) * config.model_config.get_hidden_size() ** 2,
    }


def takes_images(config: Any) -> bool:
    multimodal = config.model_config.multimodal_config
    return multimodal is not None and not multimodal.language_model_only


def _main_format(model: Any) -> str:
    """The format that most of the linears' weights are in."""
    weights = collections.Counter[str]()
    for name, layer in model.named_modules():
        if isinstance(layer, LinearBase) and "visual" not in name:
            weights[type(describe(layer)).__name__] += layer.input_size * layer.output_size
    return _FORMATS.get(max(weights, key=weights.__getitem__, default=""), "other")


def _format_of_experts(model: Any) -> str:
    layer = next((each for each in model.modules() if type(each).__name__ == "RoutedExperts"), None)
    found = "" if layer is None else experts.routed_experts(layer)
    return "other" if isinstance(found, str) else experts.format_of(found)
