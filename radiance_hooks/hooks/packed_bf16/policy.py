"""What rules packing out, and what "auto" leaves plain."""

from typing import Any

import radiance_hooks
from radiance_hooks import LoadContext
from radiance_hooks.hooks.packed_bf16 import HOOK
from radiance_hooks.toolkit import obstacles
from radiance_hooks.toolkit.auto import unless_forced, unmeasured_server

_SMALLEST = 4096 * 4096  # weights, of the measured shapes
_OWN_WORKERS = "auto", "vllm.", "radiance_hooks."
_OBSTACLES = (
    obstacles.offloading,
    obstacles.batch_invariance,
    obstacles.shared_storage,
    obstacles.no_kernels,
)


def objection(context: LoadContext) -> str | None:
    """Why no layer of this model is packed."""
    config, kind = context.vllm_config, context.model_config.hf_config.model_type
    if config.lora_config is not None:
        return "LoRA is enabled, and its layers read the plain weights"
    if config.weight_transfer_config is not None:
        return "weight transfer may write into the plain weights"
    if reason := obstacles.first(context, *_OBSTACLES):
        return reason
    if context.model_config.runner_type == "pooling":
        return "a pooling model has no decode steps"
    if context.is_draft and config.speculative_config.method != "mtp":
        return "a drafter other than MTP may read its plain weights"
    if kind not in radiance_hooks.options(HOOK)["model_types"]:
        return f"a {kind} model may read its plain weights. If it does not, add it to the option model_types"
    return _trainer(config.parallel_config) or unmeasured_server(HOOK, config)


def linears_off_by_default() -> str | None:
    return unless_forced(HOOK, "packed linears decode faster, but slow long prefills by up to 7%")


def head_off_by_default(layer: Any) -> str | None:
    return (
        None
        if layer.weight.numel() >= _SMALLEST
        else unless_forced(HOOK, "its gain is not measured on so small a head")
    )


def _trainer(parallel: Any) -> str | None:
    """Reinforcement-learning frameworks attach to vLLM in these ways, and then write into its parameters."""
    classes = filter(None, (parallel.worker_cls, parallel.worker_extension_cls))
    is_foreign = any(not str(name).startswith(_OWN_WORKERS) for name in classes)
    if is_foreign or parallel.distributed_executor_backend == "external_launcher":
        return unless_forced(
            HOOK, "a worker class, worker extension or external launcher may write plain weights"
        )
    return None
