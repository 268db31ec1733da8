"""What `enabled = "auto"` means: a hook acts only where its gain is measured, unless the user switches it on."""

import re
from typing import Any

import radiance_hooks
from radiance_hooks.binding import compat, names

MEASURED_CAPABILITY = (9, 0)  # Hopper: see docs/performance.md
# On other cards these hooks put portable GEMMs in the place of stock's. All that were timed lost: see docs/kernels.md.
_SLOWER_ELSEWHERE = ("w4a16", "packed_bf16", "moe_block", "bf16_gemm")
_PORTABLE_ELSEWHERE = (*_SLOWER_ELSEWHERE, "fp8_gemm", "mxfp4_w4a8")
_OFFER = re.compile(r"\. Set RADIANCE_HOOK_\w+=1 to switch it on here")

# Each hook's reasons to be off by default, overruled or not, and whether it may gain in spite of them.
doubts: dict[str, dict[str, bool]] = {}


def unmeasured(hook: str) -> str | None:
    """Why `enabled = "auto"` leaves the hook off on this card."""
    if _is_measured_card():
        return None
    if hook in _SLOWER_ELSEWHERE:
        return unless_forced(
            hook, "it is slower than stock without the kernels that run on Hopper cards only"
        )
    return unless_forced(hook, "its gain is measured on Hopper cards only", may_gain=True)


def unmeasured_server(hook: str, vllm_config: Any) -> str | None:
    """`unmeasured`, for a hook whose gain is measured under CUDA graphs and without torch.compile."""
    if reason := unmeasured(hook):
        return reason
    if not compat.has_cuda_graphs(vllm_config):
        return unless_forced(hook, "it gains only under CUDA graphs, which are off")
    if vllm_config.compilation_config.mode:
        return unless_forced(hook, "its gain is not measured in compiled models", may_gain=True)
    return None


def unless_forced(hook: str, reason: str, *, may_gain: bool = False) -> str | None:
    """`reason` and the way to overrule it, or None if the user has.

    With `may_gain`, `check` can advise overruling it. That is wrong where the hook is known to bring nothing.
    """
    doubts.setdefault(hook, {})[reason] = may_gain and (
        hook not in _PORTABLE_ELSEWHERE or _is_measured_card()
    )
    if radiance_hooks.enabled(hook) != "auto":
        return None
    return f"{reason}. Set RADIANCE_HOOK_{hook.upper()}=1 to switch it on here"


def without_offers(reasons: str) -> str:
    """Takes the way to overrule them out of what `unless_forced` has returned."""
    return _OFFER.sub("", reasons)


def _is_measured_card() -> bool:
    return names.current_platform.is_cuda() and names.current_platform.is_device_capability(
        MEASURED_CAPABILITY
    )
