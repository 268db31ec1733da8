"""Server settings that rule out a kind of change. Each hook lists those that apply to it."""

from collections.abc import Callable
from typing import Any

import torch

import radiance_kernels
from radiance_hooks import LoadContext, binding
from radiance_hooks.binding import compat, names

Obstacle = Callable[[LoadContext], str | None]


def first(context: LoadContext, *obstacles: Obstacle) -> str | None:
    """The reason of the first obstacle that is present."""
    return next(filter(None, (obstacle(context) for obstacle in obstacles)), None)


def context_before_loading() -> LoadContext:
    """For a hook that must decide while the model is still being built."""
    vllm_config = names.get_current_vllm_config()
    return LoadContext("", None, vllm_config, vllm_config.model_config, False)


def no_kernels(context: LoadContext) -> str | None:
    dtype = context.model_config.dtype
    if dtype not in (torch.bfloat16, torch.float16):
        return f"the activations are {dtype}, not bfloat16 or float16"
    if _inductor_launches_early_unannounced(context.vllm_config):
        return "triton.enable_pdl is set for Inductor alone. Set TORCHINDUCTOR_ENABLE_PDL=1, so that our kernels know"
    return radiance_kernels.unsupported_reason(context.vllm_config.device_config.device, fp8=False)


def no_fp8(context: LoadContext) -> str | None:
    return radiance_kernels.unsupported_reason(context.vllm_config.device_config.device)


def _inductor_launches_early_unannounced(vllm_config: Any) -> bool:
    """vLLM applies its own Inductor settings only while it compiles, and our kernels choose their order before."""
    if not vllm_config.compilation_config.inductor_compile_config.get("triton.enable_pdl"):
        return False
    from torch._inductor import config

    return not config.triton.enable_pdl


def lora(context: LoadContext) -> str | None:
    if context.vllm_config.lora_config is None:
        return None
    return "LoRA is enabled, and its adapters wrap each projection and read unquantised activations"


def offloading(context: LoadContext) -> str | None:
    if not compat.offloads_weights(context.vllm_config):
        return None
    return "weights are offloaded, and our kernels need them to stay on the card"


def batch_invariance(context: LoadContext) -> str | None:
    if not names.envs.VLLM_BATCH_INVARIANT:
        return None
    return "VLLM_BATCH_INVARIANT is set, and which of our kernels runs depends on the batch"


def direct_reload(context: LoadContext) -> str | None:
    """For a hook that leaves a parameter less memory than the checkpoint's tensor takes, and reloads by layers."""
    if getattr(names.envs, "VLLM_RELOAD_MODE", None) != "direct":
        return None
    return "VLLM_RELOAD_MODE asks for direct weight reload, which needs room for the checkpoint's tensors"


def shared_weights(context: LoadContext) -> str | None:
    """For a hook that changes how a weight is stored. The other process checks no layout."""
    if binding.imported("WeightCacheDaemon"):
        return "`vllm preload` hands its weights to servers that expect them in the layout of vLLM's kernels"
    if binding.is_a(getattr(context.vllm_config, "model_share_config", None), "ModelShareConfig"):
        return "under model sharing, servers exchange weights in the layout of vLLM's kernels"
    if context.vllm_config.load_config.load_format in ("ipc_cache", "modelexpress"):
        return "other processes share the parameters' storage"
    if context.vllm_config.parallel_config.enable_elastic_ep:
        return "under elastic expert parallelism, new ranks receive the weights as the others store them"
    return None


def rotation(linear: Any) -> str | None:
    """Why this linear needs unquantised input. vLLM 0.29 and 0.32 do not declare that for an online rotation."""
    if getattr(linear.quant_method, "input_transform", None) is None:
        return None
    return "has an online rotation, which reads unquantised input"
