"""Have vLLM allocate a BF16 table, if it fits. This runs as the model is built, before any weight is read."""

import math
from pathlib import Path
from typing import Any

import radiance_hooks
from radiance_hooks import binding
from radiance_hooks.binding import names
from radiance_hooks.formats.checkpoint.errors import CheckpointError
from radiance_hooks.formats.checkpoint.folder import glob_shards
from radiance_hooks.formats.checkpoint.memory import Budget, host_budgets, pinned_size, size_text
from radiance_hooks.formats.checkpoint.source import Source
from radiance_hooks.toolkit.wrapping import Args, Kwargs, Wrapped, argument

HOOK = "ple_table"
# Where each of vLLM's table classes allocates. Any other class uses the model's device.
_PLACES = {
    "Qwen4ExpPLEPinnedHostEmbedding": "pinned",
    "Qwen4ExpPLESharedHostEmbedding": "cpu",
    "Qwen4ExpPLEHostMemoryEmbedding": "cpu",
    "Qwen4ExpPLEDiskOffloadEmbedding": "elsewhere",
    "Qwen4ExpPLEPoolEmbedding": "elsewhere",
}


def choose_method(wrapped: Wrapped, instance: None, args: Args, kwargs: Kwargs) -> Any:
    """Left alone, vLLM refuses some NVFP4 tables outright: on ROCm, and under a plain NVFP4 config."""
    prefix = argument(args, kwargs, 1, "prefix")
    if _is_nvfp4(prefix) and not vllm_keeps_packed(_checkpoint_mentions("shard_0.weight_scale_2")):
        return wrapped(None, prefix)
    return wrapped(*args, **kwargs)


def vllm_keeps_packed(per_shard_scales: bool) -> bool:
    able = (
        binding.find("Qwen4ExpPLENvFp4EmbeddingMethod") is not None and not names.current_platform.is_rocm()
    )
    return able and not per_shard_scales and radiance_hooks.options(HOOK)["prefer_vllm"]


def check_memory(wrapped: Wrapped, embedding: Any, args: Args, kwargs: Kwargs) -> None:
    stays_small = binding.is_a(
        kwargs.get("quant_method"), "Qwen4ExpPLENvFp4EmbeddingMethod", "Qwen4ExpPLEFp8EmbeddingMethod"
    )
    if radiance_hooks.options(HOOK)["check_memory"] and not stays_small and _is_nvfp4(kwargs["prefix"]):
        shape = argument(args, kwargs, 0, "num_embeddings"), argument(args, kwargs, 1, "embedding_dim")
        place = next((place for kind, place in _PLACES.items() if binding.is_exactly(embedding, kind)), None)
        _require_room(place, shape, kwargs)
    wrapped(*args, **kwargs)


def _require_room(place: str | None, shape: tuple[int, int], kwargs: Kwargs) -> None:
    import torch

    config = names.get_current_vllm_config()
    ranks = (kwargs.get("parallel_group") or names.get_tp_group()).world_size
    size = math.prod(shape) * (kwargs.get("params_dtype") or torch.get_default_dtype()).itemsize
    needed, detail = size // ranks, f", shared among {ranks} ranks" * (ranks > 1)
    # A vLLM that has this function pins the exact size.
    if place == "pinned" and not binding.find("registered_host_table"):
        detail += ", and torch rounds pinned memory up to a power of two" * (pinned_size(needed) > needed)
        needed = pinned_size(needed)
    elif place is None:  # the same memory also holds the shard being made, and the one being loaded
        needed += 2 * size // getattr(config.model_config.hf_text_config, "split_ngram_parts", 512)
        place = torch.empty(0).device.type
    if place == "cuda":
        free, total = torch.cuda.mem_get_info()
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        budgets, neighbours = [Budget("GPU memory", total, free + cached)], 1
    else:
        budgets = host_budgets() if place in ("cpu", "pinned") else []
        neighbours = min(ranks, config.parallel_config.local_world_size, torch.cuda.device_count() or ranks)
    for budget in budgets:
        if not budget.holds(needed, neighbours):
            raise MemoryError(
                f"{kwargs['prefix']} cannot fit: the NVFP4 table expands to {size_text(size)}{detail}. "
                f"That needs {neighbours} x {size_text(needed)} of {budget.name}, which has "
                f"{size_text(budget.available)} available of {size_text(budget.total)}. Give it more memory, "
                "or use vLLM 0.33 or later on an NVIDIA card, which can keep the table packed. "
                "RADIANCE_HOOK_PLE_TABLE__CHECK_MEMORY=0 skips this check."
            )


def _is_nvfp4(prefix: str) -> bool:
    config = names.get_current_vllm_config()
    return (
        getattr(config.model_config.hf_text_config, "ple_embedding_dtype", None) == "nvfp4"
        or getattr(config.quant_config, "_resolve_quant_algo", lambda prefix: None)(prefix) == "NVFP4"
        or _checkpoint_mentions("shard_0.weight_scale")
    )


def _checkpoint_mentions(leaf: str) -> bool:
    """Only a local folder can tell this early: vLLM downloads weights after it has built the model."""

    folder = names.get_current_vllm_config().model_config.model
    source = Source(folder, [str(file) for file in glob_shards(Path(folder))])
    try:
        return source.readable and source.may_hold(f"ngram_embedding.{leaf}")
    except CheckpointError:  # reported when the file is loaded, if it ever is
        return False
