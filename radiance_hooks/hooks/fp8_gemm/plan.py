"""The post-load step. It returns why a linear stays as it is, or gives it our GEMM."""

from typing import Any

from radiance_hooks import LoadContext
from radiance_hooks.binding import compat
from radiance_hooks.engine.errors import Unconcerned
from radiance_hooks.hooks.fp8_gemm import HOOK
from radiance_hooks.linears import describe
from radiance_hooks.linears.attach import attach
from radiance_hooks.linears.block_fp8 import BlockFp8
from radiance_hooks.linears.fp8 import Fp8
from radiance_hooks.linears.inputs import PER_TOKEN, STATIC
from radiance_hooks.linears.race import proven_gemm
from radiance_hooks.toolkit import obstacles
from radiance_hooks.toolkit.auto import unless_forced, why_off_on_this_card

_OBSTACLES = (obstacles.batch_invariance, obstacles.offloading, obstacles.no_kernels, obstacles.no_fp8)


def take_over(layer: Any, context: LoadContext) -> str | None:
    linear = describe(layer)
    if not isinstance(linear, Fp8 | BlockFp8):
        return Unconcerned("the weights are not FP8, or vLLM runs them without FP8 activations")
    if (
        reason := obstacles.first(context, *_OBSTACLES)
        or linear.why_no_gemm()
        or _off_by_default(linear, context)
    ):
        return reason
    if linear.kernel.config.out_dtype not in (None, context.model_config.dtype):
        return f"its result is {linear.kernel.config.out_dtype}, unlike the model's"
    if isinstance(gemm := proven_gemm(HOOK, linear, context), str):
        return gemm
    attach(linear, gemm, HOOK, **({"site": "block"} if isinstance(linear, BlockFp8) else {}))
    return None


def _off_by_default(linear: Fp8 | BlockFp8, context: LoadContext) -> str | None:
    if not compat.has_cuda_graphs(context.vllm_config):
        return unless_forced(HOOK, "it gains only under CUDA graphs, which are off")
    if isinstance(linear, Fp8) and linear.activations not in (PER_TOKEN, STATIC):
        return unless_forced(
            HOOK, "its gain is not measured with one dynamic scale for all tokens", may_gain=True
        )
    return why_off_on_this_card(HOOK)
