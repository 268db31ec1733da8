"""The post-load step: it reports each layer's back end, and compiles what serving will need."""

from typing import Any

from vllm.model_executor.kernels.linear.mxfp4.base import MxFp4LinearKernel

from radiance_hooks import LoadContext, skipped
from radiance_hooks.engine import runtime
from radiance_hooks.hooks.mxfp4_w4a8 import HOOK
from radiance_hooks.hooks.mxfp4_w4a8.linear import W4A8Linear, weights_of
from radiance_hooks.hooks.mxfp4_w4a8.warm_up import warm_up
from radiance_hooks.toolkit import compat


def prepare(layer: Any, context: LoadContext) -> str | None:
    kernel = compat.kernel_of(layer, MxFp4LinearKernel)
    if kernel is None:
        return "the linear is not MXFP4"
    if not isinstance(kernel, W4A8Linear):
        return getattr(kernel, "radiance_reason", "its kernel was chosen before the hook was installed")
    if kernel.why_portable:
        name = context.name.rpartition(".")[2]
        skipped(HOOK, f"a {name} takes the slower, portable GEMM: {kernel.why_portable}")
    if runtime.engine is not None:  # the back end shapes a compiled graph, and follows from the weights
        runtime.engine.ledgers[HOOK].decided([context.name, kernel.backend])
    if kernel.backend != "humming" and not hasattr(layer, "radiance_columns"):  # gdn_merge warms those up
        warm_up(weights_of(layer), layer.bias, kernel.rows, context)
    return None
