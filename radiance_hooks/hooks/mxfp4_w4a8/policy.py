"""Whether the hook takes a model's MXFP4 layers, and which back end each gets."""

from typing import Any, Literal

from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor import utils
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8DynamicTokenSym

import radiance_hooks
from radiance_hooks.hooks.fp8_input import cannot_run, unless_forced, unmeasured
from radiance_hooks.hooks.mxfp4_w4a8 import HOOK
from radiance_kernels import mxfp4

Backend = Literal["hopper", "portable", "humming"]
_OPTIONS = ("auto", "triton", "humming")


def objection(stock: Any) -> str | None:
    """Why the kernel that vLLM chose is to stay."""
    config, name = get_current_vllm_config(), type(stock).__name__
    if _option() == "humming" and not _is_humming_fp8(stock):
        raise radiance_hooks.ConfigError(
            f"the option backend of {HOOK} is 'humming', but vLLM does not run Humming with FP8 activations here"
        )
    if name.startswith("Fake"):
        return "the layer is quantised again while it loads"
    if getattr(utils, "is_weights_pre_processed", bool)():
        return "the weights arrive in the layout of vLLM's own kernel"
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set, and our tiling depends on the batch"
    if reason := cannot_run(config, config.model_config):
        return reason
    if not _is_humming_fp8(stock):
        return unless_forced(
            HOOK, f"stock runs {name} without per-token FP8 activations, so results would change"
        )
    if config.kernel_config.linear_backend != "auto":
        return unless_forced(HOOK, "--linear-backend asks for a kernel by name")
    return unmeasured(HOOK)


def most_tokens() -> int:
    """The tokens in this server's largest decode step."""
    config = get_current_vllm_config()
    drafts = config.speculative_config.num_speculative_tokens if config.speculative_config else 0
    return config.scheduler_config.max_num_seqs * (1 + drafts)


def choose(stock: Any, weights: mxfp4.Weights, tokens: int) -> tuple[Backend, str | None]:
    """A layer's back end, and why it is the slow one if it is."""
    if not mxfp4.reads_packed(weights.codes.device):
        return "humming" if _option() == "humming" else "portable", None
    reason = mxfp4.unpackable(weights.codes, weights.exponents)
    if reason is not None:  # Humming would round such weights
        return "portable", reason
    if _option() == "auto" and _is_humming_fp8(stock):
        return "hopper" if mxfp4.speed_up(len(weights.codes), weights.depth, tokens) >= 1 else "humming", None
    return "humming" if _option() == "humming" else "hopper", None


def _option() -> str:
    option = radiance_hooks.options(HOOK)["backend"]
    if option not in _OPTIONS:
        raise radiance_hooks.ConfigError(f"the option backend of {HOOK} is {option!r}, not one of {_OPTIONS}")
    return option


def _is_humming_fp8(stock: Any) -> bool:
    executed = getattr(stock, "executed_activation_key", lambda key: None)  # from 0.35
    is_humming = type(stock).__name__ == "HummingMxFp4LinearKernel"
    return is_humming and executed(stock.config.activation_quant_key) == kFp8DynamicTokenSym
