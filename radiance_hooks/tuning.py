"""Stock vLLM's fastest flags that change no result, for a model, a card and the installed release."""

import argparse
import functools
import importlib.util
from collections.abc import Mapping, Sequence
from typing import Any

from vllm.config import SpeculativeConfig
from vllm.platforms import current_platform

# By the path of the argument: its name, and then its key if the argument is a config.
Flags = dict[tuple[str, ...], Any]

LOAD_TOKENS = 4096  # the longest prefill that ordinary traffic is tuned for
_DEFAULT_GRAPH, _LARGEST_GRAPH = 512, 8192  # tokens
_PREFILL_GRAPHS = "max_prefill_cudagraph_capture_tokens"
_DRAFT_HEAD = "draft_lm_head_quantization"
_MOST_REPLAYED_DRAFTS = 7
_MACHETE_GROUPS = None, -1, 64, 128  # vLLM already gives other group sizes to Humming


def tuned_flags(
    given: argparse.Namespace, model: Any, drafts: int, prefill: int, arguments: Sequence[str]
) -> Flags:
    """The flags for settings that `arguments` does not mention. `prefill` is the longest prefill, in tokens."""
    flags: Flags = {}
    if tokens := _prefill_graph_tokens(given, prefill):
        flags["compilation_config", _PREFILL_GRAPHS] = tokens
    if drafts and _can_quantise_draft_head(given, model):
        flags["speculative_config", _DRAFT_HEAD] = "fp8"
    if 0 < drafts <= _MOST_REPLAYED_DRAFTS and _can_replay(given, model):
        flags["use_replayssm",] = True
    if _has_humming() and given.linear_backend == "auto" and _runs_on_machete(_quantisation(model)):
        flags["linear_backend",] = "humming"
    mentioned = " ".join(arguments).replace("-", "_")
    return {path: value for path, value in flags.items() if path[-1] not in mentioned}


def apply_flags(flags: Flags, given: argparse.Namespace) -> None:
    """A second `--speculative-config` would replace the user's, so the flags go into the parsed arguments."""
    for (*parents, name), value in flags.items():
        holder = functools.reduce(getattr, parents, given)
        (holder if isinstance(holder, dict) else vars(holder))[name] = value


def spelled(flags: Flags) -> list[str]:
    """As `vllm serve` takes them."""
    return [
        "--" + ".".join([first.replace("_", "-"), *keys]) + ("" if value is True else f"={value}")
        for (first, *keys), value in flags.items()
    ]


def graph_sizes_are_given(given: argparse.Namespace) -> bool:
    chosen = *vars(given).items(), *vars(given.compilation_config).items()
    return given.enforce_eager or any(value for name, value in chosen if "cudagraph_capture" in name)


def _prefill_graph_tokens(given: argparse.Namespace, prefill: int) -> int | None:
    """Larger graphs slow decode steps a little, so a server without long prefills gets none."""
    if not hasattr(given.compilation_config, _PREFILL_GRAPHS) or graph_sizes_are_given(given):
        return None
    if not current_platform.is_cuda_alike() or _is_cuda_family(100):  # Blackwell has them by default
        return None
    tokens = min(prefill, _LARGEST_GRAPH)
    return tokens if tokens > _DEFAULT_GRAPH else None


def _can_quantise_draft_head(given: argparse.Namespace, model: Any) -> bool:
    config = given.speculative_config or {}
    return (
        _DRAFT_HEAD in SpeculativeConfig.__dataclass_fields__
        and _DRAFT_HEAD not in config
        and str(config.get("method") or getattr(given, "spec_method", None)).endswith("mtp")
        and current_platform.supports_fp8()
        and model.head_dtype == model.dtype
        and not _head_is_quantised(_quantisation(model))
    )


def _head_is_quantised(quantisation: Mapping[str, Any]) -> bool:
    groups = (quantisation.get("config_groups") or {}).values()
    named = [*quantisation.get("quantized_layers", ()), *(t for g in groups for t in g.get("targets", ()))]
    return bool(quantisation.get("lm_head")) or any("lm_head" in name for name in named)


def _can_replay(given: argparse.Namespace, model: Any) -> bool:
    return (
        "linear_attention" in (getattr(model.hf_text_config, "layer_types", None) or ())
        and getattr(model, "supports_replayssm", False)
        and not given.use_replayssm
        and given.pipeline_parallel_size == 1
        and not given.kv_transfer_config
    )


def _has_humming() -> bool:
    """Only on Hopper, because Humming was measured against Machete, which runs nowhere else."""
    return _is_cuda_family(90) and importlib.util.find_spec("humming") is not None


def _runs_on_machete(quantisation: Mapping[str, Any]) -> bool:
    """Whether the weights are INT4 and the activations stay as they are."""
    if groups := quantisation.get("config_groups"):
        schemes = [(group.get("weights") or {}, group.get("input_activations")) for group in groups.values()]
        return all(
            (weights.get("type"), weights.get("num_bits"), inputs) == ("int", 4, None)
            for weights, inputs in schemes
        ) and any(weights.get("group_size") in _MACHETE_GROUPS for weights, _ in schemes)
    return (
        quantisation.get("quant_method") in ("gptq", "awq", "auto-round")
        and quantisation.get("bits") == 4
        and quantisation.get("data_type", "int").startswith("int")
        and quantisation.get("group_size") in _MACHETE_GROUPS
    )


def _quantisation(model: Any) -> Mapping[str, Any]:
    configs = model.hf_config, model.hf_text_config
    return next(filter(None, (getattr(config, "quantization_config", None) for config in configs)), {})


def _is_cuda_family(capability: int) -> bool:
    return current_platform.is_cuda() and current_platform.is_device_capability_family(capability)
