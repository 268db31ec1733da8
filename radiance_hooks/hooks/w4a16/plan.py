"""The post-load steps. They say why a layer stayed with stock, and bind our GEMM to a linear's weights."""

from typing import Any

from radiance_hooks import KernelError, LoadContext
from radiance_hooks.hooks.w4a16.linear import W4A16Linear
from radiance_hooks.linears import describe, four_bit
from radiance_hooks.linears.four_bit_experts import storage_of
from radiance_hooks.toolkit import compat


def prepare(layer: Any, context: LoadContext) -> str | None:
    linear = describe(layer)
    if not isinstance(linear, four_bit.FourBit):
        return "the linear is not on one of vLLM's INT4 or NVFP4 kernels"
    kernel = linear.kernel
    if not isinstance(kernel, W4A16Linear):
        return _why_left(kernel, compat.method_of(layer))
    kernel.gemm = four_bit.bind(
        four_bit.weights_of(layer, kernel.names), kernel.rows, context.model_config.dtype
    )
    return None


def report_experts(layer: Any, context: LoadContext) -> str | None:
    method = layer.quant_method
    if storage_of(method) is None:
        return "the routed experts are not in a 4-bit format that the hook reads"
    return None if hasattr(method, "radiance_experts") else _why_left(method, method)


def _why_left(marked: Any, method: Any) -> str:
    if getattr(marked, "radiance_failed", False):
        raise KernelError(marked.radiance_reason)
    unknown = f"the hook does not support {type(method).__name__}"
    return getattr(marked, "radiance_reason", None) or unknown
