"""Makes torch, Triton and vLLM believe in a card. Whatever would run on it does nothing."""

import contextlib
import importlib
import os
import sys
from types import SimpleNamespace
from typing import Any

import torch
import triton
import wrapt
from triton.backends.compiler import GPUTarget

from radiance_hooks import noop
from radiance_hooks.dry_run.cards import Card

_L2_CACHE = 50 << 20  # bytes. No decision depends on it.


class _Idle(contextlib.nullcontext[None]):
    """A stream, an event or a device guard."""

    cuda_stream = device_index = priority = 0

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__()

    record = record_event = wait = wait_event = wait_stream = synchronize = noop


class _HostGenerator(torch.Generator):
    def __new__(cls, device: object = None) -> "_HostGenerator":
        return super().__new__(cls)

    __init__ = noop


def pretend(card: Card) -> None:
    """Call it before vLLM is imported."""
    sys.setdlopenflags(os.RTLD_LAZY)  # vLLM's extensions then load without the driver's functions
    importlib.import_module("torch._dynamo")  # it collects the real torch.cuda
    _answer_for(card)
    _idle_triton(card)
    _idle_humming(card)
    _answer_flashinfer(card)
    name = "rocm.RocmPlatform" if card.amd_architecture else "cuda.NonNvmlCudaPlatform"

    @wrapt.when_imported("vllm.platforms")  # older releases ask for the platform during `import vllm`
    def choose(module: Any) -> None:
        module.resolve_current_platform_cls_qualname = _returning(f"vllm.platforms.{name}")

    platform = importlib.import_module("vllm.platforms").current_platform
    type(platform).device_count = classmethod(lambda cls: 64)


def _answer_for(card: Card) -> None:
    memory, shared = card.gibibytes << 30, card.shared_kibibytes << 10
    properties = SimpleNamespace(
        name=card.name,
        major=card.capability[0],
        minor=card.capability[1],
        gcnArchName=card.amd_architecture,
        multi_processor_count=card.processors,
        total_memory=memory,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=shared,
        shared_memory_per_multiprocessor=shared + 1024,
        max_threads_per_multi_processor=2048,
        L2_cache_size=_L2_CACHE,
        warp_size=32,
        is_integrated=False,
    )
    answers: dict[str, Any] = {
        "is_available": True,
        "is_initialized": True,
        "is_current_stream_capturing": False,
        "device_count": 64,
        "get_device_properties": properties,
        "get_device_capability": card.capability,
        "get_device_name": card.name,
        "memory_stats": {},
        **dict.fromkeys(("mem_get_info", "get_memory_info"), (memory, memory)),
        **dict.fromkeys(("current_device", "current_device_index"), 0),
        **dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved"), 0),
        **dict.fromkeys(("current_stream", "default_stream", "stream"), _Idle()),
        **dict.fromkeys(("init", "_lazy_init", "set_device", "set_device_index", "set_stream"), None),
        **dict.fromkeys(("synchronize", "empty_cache", "reset_peak_memory_stats"), None),
        **dict.fromkeys(("manual_seed", "manual_seed_all"), None),  # they would seed the real cards
        "graph_pool_handle": (0, 0),
    }
    for module in torch.cuda, torch.accelerator:
        for name in answers.keys() & vars(module).keys():
            setattr(module, name, _returning(answers[name]))
    for name in "Stream", "Event", "device":
        setattr(torch.cuda, name, _Idle)
    torch.Stream = torch.Event = torch.accelerator.device_index = _Idle  # type: ignore
    torch.Generator = _HostGenerator  # type: ignore[misc]
    if card.amd_architecture:
        torch.version.hip = torch.version.hip or "7.0.0"


def _idle_triton(card: Card) -> None:
    major, minor = card.capability
    target = GPUTarget("cuda", 10 * major + minor, 32)
    if card.amd_architecture:
        target = GPUTarget("hip", card.amd_architecture, 64)
    limits = {"max_shared_mem": card.shared_kibibytes << 10, "multiprocessor_count": card.processors}
    driver = SimpleNamespace(
        get_current_target=_returning(target),
        get_current_device=_returning(0),
        get_current_stream=_returning(0),
        get_active_torch_device=_returning(torch.device("cuda", 0)),
        utils=SimpleNamespace(get_device_properties=_returning(limits)),
    )
    triton.runtime.driver.set_active(driver)
    triton.runtime.JITFunction.run = triton.runtime.Autotuner.run = noop


def _idle_humming(card: Card) -> None:
    """vLLM's library of 4-bit kernels asks the driver itself, and compiles the kernels that repack weights."""
    major, minor = card.capability
    facts = SimpleNamespace(
        index=0,
        name=card.name,
        is_ppu=False,
        sm_major=major,
        sm_minor=minor,
        sm_version=10 * major + minor,
        sm_count=card.processors,
        max_smem_size=card.shared_kibibytes << 10,
        l2_cache_size=_L2_CACHE,
    )

    @wrapt.when_imported("humming.utils.device")
    def answer(module: Any) -> None:
        module._extension = SimpleNamespace(_DeviceInfo=_returning(facts))

    @wrapt.when_imported("humming.ops.weight")
    def idle(module: Any) -> None:
        vars(module).update({name: _returning(noop) for name in vars(module) if name.endswith("Kernel")})


def _answer_flashinfer(card: Card) -> None:
    """It asks the driver how many clusters fit, to size the workspace of Flash-Next's attention on Blackwell."""

    @wrapt.when_imported("flashinfer.attention.prims_ts._hardware")
    def answer(module: Any) -> None:
        module._query_max_active_clusters = lambda device, size: card.processors // size


def _returning(value: object) -> Any:
    return lambda *args, **kwargs: value
