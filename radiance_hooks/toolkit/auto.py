"""What `enabled = "auto"` means: a hook acts only where its gain is measured, unless the user switches it on."""

from typing import Any

import radiance_hooks
from radiance_hooks.binding import compat, names

MEASURED_CAPABILITY = (9, 0)  # Hopper: see docs/performance.md


def unmeasured(hook: str) -> str | None:
    """Why `enabled = "auto"` leaves the hook off on this card."""
    if names.current_platform.is_cuda() and names.current_platform.is_device_capability(MEASURED_CAPABILITY):
        return None
    return unless_forced(hook, "its gain is measured on Hopper cards only")


def unmeasured_server(hook: str, vllm_config: Any) -> str | None:
    """`unmeasured`, for a hook whose gain is measured under CUDA graphs and without torch.compile."""
    if reason := unmeasured(hook):
        return reason
    if not compat.has_cuda_graphs(vllm_config):
        return unless_forced(hook, "it gains only under CUDA graphs, which are off")
    if vllm_config.compilation_config.mode:
        return unless_forced(hook, "its gain is not measured in compiled models")
    return None


def unless_forced(hook: str, reason: str) -> str | None:
    """`reason` and the way to overrule it, or None if the user has."""
    if radiance_hooks.enabled(hook) != "auto":
        return None
    return f"{reason}. Set RADIANCE_HOOK_{hook.upper()}=1 to switch it on here"
