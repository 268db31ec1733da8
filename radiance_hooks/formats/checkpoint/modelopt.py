"""Where a ModelOpt config declares CSF. vLLM decodes only what is declared."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

KEY = "weight_scale_encoding"
Config = dict[str, Any]


def recipes(configs: Iterable[Config]) -> Iterator[tuple[str | None, Config]]:
    """Each NVFP4 recipe in `config.json` and `hf_quant_config.json`, with its layer if it is for one only."""
    for config in configs:
        layers = config.get("quantized_layers")
        for layer, recipe in (None, config), *(layers.items() if isinstance(layers, dict) else ()):
            if isinstance(recipe, dict) and (KEY in recipe or "NVFP4" in str(recipe.get("quant_algo"))):
                yield layer, recipe
        sections = map(config.get, ("quantization_config", "quantization", "text_config"))
        yield from recipes(section for section in sections if isinstance(section, dict))


def declare(configs: Iterable[Config], encoding: str, scales: Iterable[str]) -> None:
    """Edit the configs to say that `scales`, and no others, have this encoding."""
    covered = {name[:at] for name in scales for at, letter in enumerate(name) if letter == "."}
    for layer, recipe in recipes(configs):
        recipe.pop(KEY, None)
        if covered and (layer is None or layer in covered):
            recipe[KEY] = encoding


def declares_table(configs: Collection[Config]) -> bool:
    """Whether they say that the PLE table is NVFP4."""
    texts = [section for config in configs for section in (config, config.get("text_config"))]
    return any(
        isinstance(text, dict) and text.get("ple_embedding_dtype") == "nvfp4" for text in texts
    ) or any(layer and layer.endswith("ngram_embedding") for layer, _ in recipes(configs))
