"""The post-load step: it reports each layer's back end, and binds our GEMM to the weights."""

from typing import Any

from radiance_hooks import KernelError, LoadContext, skipped
from radiance_hooks.engine import runtime
from radiance_hooks.hooks.mxfp4_w4a8 import HOOK
from radiance_hooks.hooks.mxfp4_w4a8.linear import W4A8Linear
from radiance_hooks.linears import describe
from radiance_hooks.linears.mxfp4 import Mxfp4


def prepare(layer: Any, context: LoadContext) -> str | None:
    linear = describe(layer)
    if not isinstance(linear, Mxfp4):
        return "the linear is not MXFP4"
    kernel = linear.kernel
    if not isinstance(kernel, W4A8Linear):
        return getattr(kernel, "radiance_reason", "its kernel was chosen before the hook was installed")
    if kernel.failure:
        raise KernelError(kernel.failure)
    if kernel.why_portable:
        name = context.name.rpartition(".")[2]
        skipped(HOOK, f"a {name} takes the slower, portable GEMM: {kernel.why_portable}")
    if runtime.engine is not None:  # the back end shapes a compiled graph, and follows from the weights
        runtime.engine.ledgers[HOOK].decided([context.name, kernel.backend])
    if kernel.backend != "humming":
        linear.serve(context)
    return None
