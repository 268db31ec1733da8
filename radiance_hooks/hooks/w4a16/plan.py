"""The post-load step: it says why a layer stayed with stock, or binds our GEMM to the weights."""

from typing import Any

from radiance_hooks import KernelError, LoadContext
from radiance_hooks.hooks.w4a16 import policy
from radiance_hooks.hooks.w4a16.linear import W4A16Linear
from radiance_hooks.linears import describe, four_bit
from radiance_hooks.toolkit import compat


def prepare(layer: Any, context: LoadContext) -> str | None:
    linear = describe(layer)
    if not isinstance(linear, four_bit.FourBit):
        return "the linear is not on one of vLLM's INT4 or NVFP4 kernels"
    kernel = linear.kernel
    if not isinstance(kernel, W4A16Linear):
        if getattr(kernel, "radiance_failed", False):
            raise KernelError(kernel.radiance_reason)
        unknown = f"the hook does not support {type(compat.method_of(layer)).__name__}"
        return getattr(kernel, "radiance_reason", None) or policy.off_by_default() or unknown
    kernel.gemm = four_bit.bind(
        four_bit.weights_of(layer, kernel.names), kernel.rows, context.model_config.dtype
    )
    return None
