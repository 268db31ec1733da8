"""What `enabled = "auto"` means: a hook acts only where its gain is measured, unless the user switches it on."""

import re
from typing import Any

import radiance_hooks
from radiance_hooks.binding import compat, names
from radiance_hooks.engine import switches

_OFFER = re.compile(r"\. Set RADIANCE_HOOK_\w+=1 to switch it on here")

# Each hook's reasons to be off by default, overruled or not, and whether it may gain in spite of them.
doubts: dict[str, dict[str, bool]] = {}


def why_off_on_this_card(hook: str) -> str | None:
    """Why "auto" leaves the hook off on this card. Elsewhere, a race against vLLM's kernel may still do so."""
    if names.current_platform.is_cuda() and names.current_platform.has_device_capability(80):
        return None
    return unless_forced(hook, "it is on by default only on NVIDIA cards from sm_80 on", may_gain=True)


def why_off_in_this_server(hook: str, vllm_config: Any, *, even_compiled: bool = False) -> str | None:
    """`why_off_on_this_card`, for a hook whose gain is measured under CUDA graphs, usually without torch.compile."""
    if reason := why_off_on_this_card(hook):
        return reason
    if not compat.has_cuda_graphs(vllm_config):
        return unless_forced(hook, "it gains only under CUDA graphs, which are off")
    if vllm_config.compilation_config.mode and not even_compiled:
        return unless_forced(hook, "its gain is not measured in this compiled model", may_gain=True)
    return None


def unless_forced(hook: str, reason: str, *, may_gain: bool = False) -> str | None:
    """`reason` with the variable that forces the hook on, or None if the user has forced it on.

    With `may_gain`, `check` can advise forcing it. Leave that off where the hook is known to bring nothing.
    """
    doubts.setdefault(hook, {})[reason] = may_gain
    if radiance_hooks.enabled(hook) != "auto":
        return None
    return reason + switches.offer(hook)


def without_offers(reasons: str) -> str:
    """Removes the "Set RADIANCE_HOOK_..." sentences that `unless_forced` has added."""
    return _OFFER.sub("", reasons)
