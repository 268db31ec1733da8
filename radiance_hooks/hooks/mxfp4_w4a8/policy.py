"""Whether the hook takes a model's MXFP4 layers."""

from typing import Any

import radiance_hooks
from radiance_hooks import LoadContext, binding
from radiance_hooks.hooks.mxfp4_w4a8 import HOOK
from radiance_hooks.hooks.mxfp4_w4a8.backends import OPTIONS
from radiance_hooks.linears.inputs import PER_TOKEN
from radiance_hooks.toolkit import obstacles
from radiance_hooks.toolkit.auto import unless_forced, why_off_on_this_card

_OBSTACLES = (
    obstacles.batch_invariance,
    obstacles.offloading,
    obstacles.shared_weights,
    obstacles.no_kernels,
    obstacles.no_fp8,
)


def objection(stock: Any, context: LoadContext) -> str | None:
    """Why the kernel that vLLM chose is to stay."""
    config, name = context.vllm_config, type(stock).__name__
    if option_backend() == "humming" and not is_humming_fp8(stock):
        raise radiance_hooks.ConfigError(
            f"the option backend of {HOOK} is 'humming', but vLLM does not run Humming with FP8 activations here"
        )
    if binding.is_a(stock, "FakeLinearKernel"):
        return "the layer is quantised again while it loads"
    if reason := obstacles.first(context, *_OBSTACLES):
        return reason
    if not is_humming_fp8(stock):
        return unless_forced(
            HOOK,
            f"stock runs {name} without per-token FP8 activations, so results would change",
            may_gain=True,
        )
    if config.kernel_config.linear_backend != "auto":
        return unless_forced(HOOK, "--linear-backend asks for a kernel by name")
    return why_off_on_this_card(HOOK)


def option_backend() -> str:
    option = radiance_hooks.options(HOOK)["backend"]
    if option not in OPTIONS:
        raise radiance_hooks.ConfigError(f"the option backend of {HOOK} is {option!r}, not one of {OPTIONS}")
    return option


def is_humming_fp8(stock: Any) -> bool:
    executed = getattr(stock, "executed_activation_key", lambda key: None)  # from 0.35
    is_humming = binding.is_exactly(stock, "HummingMxFp4LinearKernel")
    return is_humming and executed(stock.config.activation_quant_key) == PER_TOKEN.key
