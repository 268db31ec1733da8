"""Models that need no download: a real model's geometry, with random weights."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from radiance_hooks import whole_file
from radiance_hooks.bench import geometries
from radiance_hooks.bench.geometries import QWEN_9B, QWEN_27B, QWEN_35B, Config
from radiance_hooks.testing.layouts import LAYOUTS

EXTENSION = "radiance_hooks.bench.random_weights.Extension"
LOAD_FORMAT = "radiance_random"
LOADER = "--load-format", LOAD_FORMAT, "--worker-extension-cls", EXTENSION
_CHAT_TEMPLATE = "{% for message in messages %}{{ message['content'] }} {% endfor %}"
_MTP = ("--speculative-config", '{"method": "mtp", "num_speculative_tokens": 3}')
_TEXT_ONLY = ("--language-model-only",)  # with it, vLLM needs no processor files
_VISION_LINEARS = ("attn.qkv", "attn.proj", "mlp.linear_fc1", "mlp.linear_fc2")
# The projections of a gated delta net (GDN) layer that a layout keeps in BF16.
_BA = ("in_proj_a", "in_proj_b")
_WHOLE_GDN = (*_BA, "in_proj_qkv", "in_proj_z", "out_proj")


class DFlash2(NamedTuple):
    layers: int
    width: int  # of its MLP
    sources: tuple[int, ...]  # the target's layers whose outputs it reads

    def write(self, folder: Path, target: Config, share: float) -> tuple[str, str]:
        """Writes the drafter's config. Its layer count shrinks by the same `share` as the target's."""
        sources = sorted({int(layer * share) for layer in self.sources})
        config = geometries.dflash(target, math.ceil(self.layers * share), self.width, sources)
        whole_file.write(folder / "config.json", json.dumps(config))
        return "--speculative-config", json.dumps(
            {"method": "dflash", "model": str(folder), "num_speculative_tokens": 7}
        )


@dataclass(frozen=True)
class Preset:
    config: Callable[[int], Config]  # for a number of layers
    layers: int
    vocabulary: int
    arguments: tuple[str, ...] = ()
    drafter: DFlash2 | None = None

    def write(self, folder: Path, layers: int | None = None) -> tuple[str, ...]:
        """Write `config.json`, and return the arguments that vLLM needs beside the folder.

        With fewer layers the vocabulary shrinks in proportion, so that the head keeps its share of a step.
        """
        layers = layers or self.layers
        config = self.config(layers) | {"dtype": "bfloat16"}
        vocabulary = self.vocabulary * layers // self.layers
        text_config(config).update(num_hidden_layers=layers, vocab_size=vocabulary, dtype="bfloat16")
        whole_file.write(folder / "config.json", json.dumps(config))
        drafts = self.drafter and self.drafter.write(
            folder / "drafter", text_config(config), layers / self.layers
        )
        return *LOADER, *self.arguments, *(drafts or ())


def write_tokenizer(folder: Path) -> tuple[str, str]:
    """Give the preset in `folder` a word for every token and a chat template, and return vLLM's argument for them.

    They get a folder of their own. Beside a Qwen config, Transformers would rebuild a tokenizer that encodes nothing.
    """
    from tokenizers import Tokenizer, models, pre_tokenizers

    size = text_config(json.loads((folder / "config.json").read_text()))["vocab_size"]
    tokenizer = Tokenizer(models.WordLevel({f"w{at}": at for at in range(size)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _CHAT_TEMPLATE}
    own = folder / "tokenizer"
    whole_file.write(own / "tokenizer.json", tokenizer.to_str())
    whole_file.write(own / "tokenizer_config.json", json.dumps(settings))
    # Without a config there, vLLM waits and tries again. Transformers leaves a Llama's tokenizer as it is.
    whole_file.write(own / "config.json", '{"model_type": "llama"}')
    return "--tokenizer", str(own)


def has_random_weights(load_format: str) -> bool:
    return load_format in (LOAD_FORMAT, "dummy")


def text_config(config: Config) -> Config:
    """The part that describes the language model."""
    return config.get("text_config", config)


def _plain_modules(config: Config, weights: str, gdn: tuple[str, ...], layers: int) -> list[str]:
    """What stays in BF16. Only Qwen's own FP8 quantises the MTP layer, and it names each module in full."""
    text, multimodal = text_config(config), "vision_config" in config
    mixer = [f"linear_attn.{name}" for name in ("conv1d", *gdn)] if "layer_types" in text else []
    gates = ["mlp.gate"] if "num_experts" in text else []
    gates += ["mlp.shared_expert_gate"] if "shared_expert_intermediate_size" in text else []
    if weights != "qwen_fp8":
        others = ["re:.*mtp.*", "re:.*visual.*"] if multimodal else []
        return ["lm_head", *others, *(f"re:.*{re.escape(name)}$" for name in mixer + gates)]
    stack = "model.language_model.layers" if multimodal else "model.layers"
    names = ["lm_head", *(["mtp.fc", *(f"mtp.layers.0.{name}" for name in gates)] if mixer else [])]
    names += [f"{stack}.{at}.{name}" for at in range(layers) for name in mixer + gates]
    names += [
        f"{stack}.{at - 1}.ple.{name}_proj"
        for at in text.get("ple_layer_ids", ())
        for name in ("key", "value")
    ]
    if multimodal:
        blocks = range(geometries.VISION["depth"])
        names += [f"model.visual.blocks.{at}.{name}" for at in blocks for name in _VISION_LINEARS]
        names += [f"model.visual.merger.linear_fc{at}" for at in (1, 2)]
    return names


def _stored_as(
    weights: str, geometry: Callable[[int], Config], plain_gdn: tuple[str, ...] = ()
) -> Callable[[int], Config]:
    def quantised(layers: int) -> Config:
        from radiance_hooks.testing.quantise import FORMATS  # it imports torch

        config = geometry(layers)
        plain = _plain_modules(config, weights, plain_gdn, layers)
        return config | {"quantization_config": FORMATS[weights].config(plain)}

    return geometry if weights == "bf16" else quantised


def _in_gptq(geometry: Callable[[int], Config]) -> Callable[[int], Config]:
    every_linear = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
    return lambda layers: geometry(layers) | {"quantization_config": every_linear}


def _qwen3_5(sizes: Config, layers: int, weights: str, plain_gdn: tuple[str, ...], *arguments: str) -> Preset:
    config = _stored_as(weights, partial(geometries.qwen3_5, sizes), plain_gdn)
    return Preset(config, layers, 248320, (*_TEXT_ONLY, *arguments))


def _four_bit(sizes: Config, layers: int, layout: str, *arguments: str, fp8_cache: bool = False) -> Preset:
    def config(layers: int) -> Config:
        model = geometries.qwen3_5(sizes, layers)
        described = LAYOUTS[layout].config(geometries.qwen3_5_modules(model["text_config"]))
        cache = {"kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"}} if fp8_cache else {}
        return model | {"quantization_config": described | cache}

    return Preset(config, layers, 248320, (*_TEXT_ONLY, *arguments))


_9b = partial(_qwen3_5, QWEN_9B, 32)
_27b = partial(_qwen3_5, QWEN_27B, 64)
_35b = partial(_qwen3_5, QWEN_35B, 40)
_FOR_27B, _FOR_35B = DFlash2(5, 17408, (5, 19, 33, 47, 61)), DFlash2(6, 6144, (1, 6, 11, 16, 22, 27, 32, 37))

PRESETS = {
    "27b-block-fp8": _27b("qwen_fp8", _BA),
    "27b-block-fp8-mtp": _27b("qwen_fp8", _BA, *_MTP),
    "27b-block-fp8-dflash2": replace(_27b("qwen_fp8", _BA), drafter=_FOR_27B),
    "27b-fp8": _27b("fp8", _BA),
    "27b-fp8-mtp": _27b("fp8", _BA, *_MTP),
    "27b-fp8-bf16-gdn": _27b("fp8", _WHOLE_GDN),
    "27b-mxfp4": _27b("mxfp4", ()),
    "27b-mxfp4-mtp": _27b("mxfp4", (), *_MTP),
    "27b-mxfp4-bf16-ba": _27b("mxfp4", _BA),
    "27b-bf16": _27b("bf16", ()),
    "27b-gptq": _four_bit(QWEN_27B, 64, "gptq"),
    "27b-awq": _four_bit(QWEN_27B, 64, "awq"),
    "27b-autoround": _four_bit(QWEN_27B, 64, "autoround"),
    "27b-autoround-dflash2": replace(_four_bit(QWEN_27B, 64, "autoround"), drafter=_FOR_27B),
    "27b-nvfp4": _four_bit(QWEN_27B, 64, "nvfp4_mixed", fp8_cache=True),
    "27b-nvfp4-mtp": _four_bit(QWEN_27B, 64, "nvfp4_mixed", *_MTP, fp8_cache=True),
    "27b-nvfp4-all": _four_bit(QWEN_27B, 64, "nvfp4_all"),
    "9b-mxfp4": _9b("mxfp4", ()),
    "9b-bf16": _9b("bf16", ()),
    "tiny-bf16": Preset(partial(geometries.qwen3_5, geometries.QWEN_TINY), 4, 32768, _TEXT_ONLY),
    "35b-a3b-block-fp8": _35b("qwen_fp8", _BA),
    "35b-a3b-block-fp8-mtp": _35b("qwen_fp8", _BA, *_MTP),
    "35b-a3b-block-fp8-dflash2": replace(_35b("qwen_fp8", _BA), drafter=_FOR_35B),
    "35b-a3b-fp8": _35b("fp8", _BA),
    "35b-a3b-bf16": _35b("bf16", ()),
    "35b-a3b-gptq": _four_bit(QWEN_35B, 40, "gptq"),
    "35b-a3b-autoround": _four_bit(QWEN_35B, 40, "autoround"),
    "35b-a3b-nvfp4": _four_bit(QWEN_35B, 40, "nvfp4_mixed", fp8_cache=True),
    "122b-a10b-nvfp4": _four_bit(geometries.QWEN_122B, 48, "nvfp4_experts", fp8_cache=True),
    "122b-a10b-block-fp8": _qwen3_5(geometries.QWEN_122B, 48, "qwen_fp8", _BA),
    "397b-a17b-block-fp8": _qwen3_5(geometries.QWEN_397B, 60, "qwen_fp8", _BA),
    "qwen3-next-80b-block-fp8": Preset(
        _stored_as("qwen_fp8", geometries.qwen3_next_80b, ("in_proj_ba",)), 48, 151936
    ),
    "flash-next-fp8": Preset(_stored_as("qwen_fp8", geometries.flash_next, _BA), 48, 248320),
    "qwen3-8b-int4": Preset(_in_gptq(geometries.qwen3_8b), 36, 151936),
    "llama-8b-int4": Preset(_in_gptq(geometries.llama_8b), 32, 128256),
    "llama-8b-fp8": Preset(_stored_as("fp8", geometries.llama_8b), 32, 128256),
    "qwen3-8b-block-fp8": Preset(_stored_as("qwen_fp8", geometries.qwen3_8b), 36, 151936),
    "30b-a3b-block-fp8": Preset(_stored_as("qwen_fp8", geometries.qwen3_30b), 48, 151936),
    # With 16 of the 128 experts two arms fit. A token does the same work, and a batch does less.
    "30b-a3b": Preset(partial(geometries.qwen3_30b, experts=16), 48, 151936),
    "llama-8b-static-fp8": Preset(_stored_as("static_fp8", geometries.llama_8b), 32, 128256),
}
