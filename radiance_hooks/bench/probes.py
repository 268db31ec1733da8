"""What the engine asks of each worker, through `collective_rpc`."""

import collections
import dataclasses
from collections.abc import Iterable
from importlib import metadata
from typing import Any

import torch

import radiance_hooks
from radiance_hooks.bench.presets import has_random_weights

IDLE = "(no kernel runs)"


def hooks(worker: object = None) -> dict[str, dict[str, Any]]:
    return {name: dataclasses.asdict(status) for name, status in radiance_hooks.status().items()}


def machine(worker: object = None) -> dict[str, str]:
    """The card and the versions, which belong beside every figure."""
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    versions = {name: metadata.version(name) for name in ("vllm", "torch")}
    triton = (metadata.packages_distributions().get("triton") or ["triton"])[0]  # AMD's has another name
    return {"card": card, **versions, "triton": metadata.version(triton), "hooks": radiance_hooks.__version__}


def missing(worker: object = None) -> list[str]:
    """The kernel libraries of a full NVIDIA install that vLLM cannot use here. Without them, stock is slower."""
    from vllm.platforms import current_platform
    from vllm.utils import deep_gemm, flashinfer

    if current_platform.is_rocm():
        return []
    wanted = current_platform.is_cuda() and any(map(current_platform.is_device_capability_family, (90, 100)))
    usable = {
        "FlashInfer": flashinfer.has_flashinfer(),
        "DeepGEMM": not wanted or deep_gemm.is_deep_gemm_supported(),
    }
    return [name for name in usable if not usable[name]]


def settings(worker: Any) -> dict[str, Any]:
    """What vLLM made of the arguments and its defaults."""
    config = worker.vllm_config
    rates = getattr(config.speculative_config, "synthetic_acceptance_rates", None)
    return {
        "max_model_len": config.model_config.max_model_len,
        "max_num_batched_tokens": config.scheduler_config.max_num_batched_tokens,
        "largest_graph": config.compilation_config.max_cudagraph_capture_size,
        "prefix_caching": config.cache_config.enable_prefix_caching,
        "extensible_kv_cache": bool(getattr(config.cache_config, "enable_extensible_kv_cache", False)),
        "drafts": getattr(config.speculative_config, "num_speculative_tokens", 0),
        "fixed_acceptance": None if rates is None else round(1 + sum(rates), 6),
    }


def vocabulary(worker: Any) -> tuple[int, bool]:
    """Its size, and whether the model can be given real text."""
    model, loading = worker.vllm_config.model_config, worker.vllm_config.load_config
    return model.get_vocab_size(), not (model.skip_tokenizer_init or has_random_weights(loading.load_format))


def skew_routing(worker: Any) -> None:
    from radiance_hooks.bench import random_weights

    random_weights.skew(worker.get_model())


@torch.inference_mode()
def accept_fixed_drafts(worker: Any, accept: bool) -> bool:
    """Sets the fixed acceptance rates to zero, or back. Returns whether this worker has any.

    They change in place, because a CUDA graph may read them.
    """
    sampler = getattr(worker.model_runner, "rejection_sampler", None)
    if (rates := getattr(sampler, "synthetic_conditional_rates", None)) is None:
        return False
    rates.copy_(vars(worker).setdefault("radiance_fixed_rates", rates.clone()) * accept)
    return True


def forget_loading(worker: object) -> None:
    """vLLM sizes its cache by what serving needs, not by what loading did."""
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def memory(worker: object) -> tuple[int, int] | None:
    """Bytes: torch's peak reservation, and what is free on the card."""
    return (
        (torch.cuda.max_memory_reserved(), torch.cuda.mem_get_info()[0])
        if torch.cuda.is_available()
        else None
    )


def start_profile(worker: Any) -> None:
    torch.cuda.synchronize()
    worker.radiance_profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    worker.radiance_profile.start()


def stop_profile(worker: Any) -> list[tuple[str, int, float]]:
    torch.cuda.synchronize()
    profile = vars(worker).pop("radiance_profile")
    profile.stop()
    on_card = (event for event in profile.events() if event.device_type.name == "CUDA")
    return share_out((event.name, event.time_range.start, event.time_range.end) for event in on_card)


def share_out(launches: Iterable[tuple[str, float, float]]) -> list[tuple[str, int, float]]:
    """Each kernel's launches and time, longest first, from each launch's name, start and end.

    A dependent launch starts early and then waits, and a side stream's runs beside others. So only the time
    after all earlier kernels have ended counts.
    """
    counts: collections.Counter[str] = collections.Counter()
    times: dict[str, float] = collections.defaultdict(float)
    clock = None
    for name, start, end in sorted(launches, key=lambda launch: launch[1:]):
        clock = start if clock is None else clock
        times[IDLE] += max(0, start - clock)
        times[name] += max(0, end - max(start, clock))
        counts[name] += 1
        clock = max(clock, end)
    return sorted(((name, counts[name], time) for name, time in times.items()), key=lambda row: -row[2])
