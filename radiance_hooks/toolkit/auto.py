"""What `enabled = "auto"` means: a hook acts only where its gain is measured, unless the user switches it on."""

from vllm.platforms import current_platform

import radiance_hooks

MEASURED_CAPABILITY = (9, 0)  # Hopper: see docs/performance.md


def unmeasured(hook: str) -> str | None:
    """Why `enabled = "auto"` leaves the hook off on this card."""
    if current_platform.is_cuda() and current_platform.is_device_capability(MEASURED_CAPABILITY):
        return None
    return unless_forced(hook, "its gain is measured on Hopper cards only")


def unless_forced(hook: str, reason: str) -> str | None:
    """`reason` and the way to overrule it, or None if the user has."""
    if radiance_hooks.enabled(hook) != "auto":
        return None
    return f"{reason}. Set RADIANCE_HOOK_{hook.upper()}=1 to switch it on here"
