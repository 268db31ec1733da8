"""What rules packing out."""

import radiance_hooks
from radiance_hooks import LoadContext
from radiance_hooks.hooks.packed_bf16 import HOOK
from radiance_hooks.toolkit import obstacles
from radiance_hooks.toolkit.auto import unless_forced, why_off_in_this_server
from radiance_kernels.common.support import is_hopper

_OFF_BY_DEFAULT = (
    "packed weights decode faster, but slow long prefills by up to 7%, and cannot be written in place"
)
_OBSTACLES = (
    obstacles.offloading,
    obstacles.batch_invariance,
    obstacles.direct_reload,
    obstacles.shared_weights,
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
    is_timed = is_hopper(config.device_config.device)  # other cards get the portable GEMM
    return why_off_in_this_server(HOOK, config) or unless_forced(HOOK, _OFF_BY_DEFAULT, may_gain=is_timed)
