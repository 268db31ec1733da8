"""Where a fusion can run, and where `enabled = "auto"` wants it to."""

import torch
from vllm.platforms import current_platform

import radiance_hooks
import radiance_kernels
from radiance_hooks.hooks.attn_quant import HOOK
from radiance_hooks.hooks.fp8_input import MEASURED_CAPABILITY

# The schemes, gated or not, for which our kernel beat stock's on Hopper: see docs/attention-fusion.md.
_FASTER: set[tuple[str, bool]] = set()
_FORCE = f"Set RADIANCE_HOOK_{HOOK.upper()}=1 to switch it on here"


def obstacle(context: radiance_hooks.LoadContext) -> str | None:
    if context.vllm_config.lora_config is not None:
        return "LoRA is enabled, and its adapters read unquantised activations"
    if context.model_config.dtype not in (torch.bfloat16, torch.float16):
        return f"the activations are {context.model_config.dtype}, not bfloat16 or float16"
    return radiance_kernels.unsupported_reason(context.vllm_config.device_config.device)


def unmeasured() -> str | None:
    if radiance_hooks.enabled(HOOK) != "auto":
        return None
    if current_platform.is_cuda() and current_platform.is_device_capability(MEASURED_CAPABILITY):
        return None
    return f"its gain is measured on Hopper cards only. {_FORCE}"


def slower(scheme: str, gated: bool) -> str | None:
    if radiance_hooks.enabled(HOOK) != "auto" or (scheme, gated) in _FASTER:
        return unmeasured()
    return f"for {'gated' if gated else 'ungated'} {scheme} it is not measured faster than stock. {_FORCE}"
