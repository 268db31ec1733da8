"""Whether the hook takes a layer."""

import sys

from radiance_hooks import LoadContext
from radiance_hooks.hooks.w4a16 import HOOK
from radiance_hooks.linears.four_bit import FourBit
from radiance_hooks.toolkit import obstacles
from radiance_hooks.toolkit.auto import unless_forced

_PRELOADER = "vllm.model_executor.model_loader.weight_cache.daemon"
_OBSTACLES = (
    obstacles.batch_invariance,
    obstacles.offloading,
    obstacles.shared_storage,
    obstacles.no_kernels,
)


def objection(linear: FourBit, context: LoadContext) -> str | None:
    """Why the kernel that vLLM chose is to stay."""
    if type(linear.stock).__name__.startswith("Fake"):
        return "the layer is quantised again while it loads"
    if type(linear.stock).__module__.startswith("vllm.models."):
        return "the model has a kernel of its own for this layer, and reads that kernel's weights directly"
    if _PRELOADER in sys.modules:
        return "`vllm preload` hands its weights to servers that expect them in the layout of vLLM's kernels"
    return obstacles.first(context, *_OBSTACLES) or linear.why_no_gemm()


def off_by_default() -> str | None:
    return unless_forced(HOOK, "off by default: its speed has not yet been measured against stock")
