"""The post-load step: it reports each layer's back end."""

from typing import Any

from radiance_hooks import LoadContext, skipped
from radiance_hooks.engine import runtime
from radiance_hooks.engine.errors import Unconcerned
from radiance_hooks.hooks.mxfp4_w4a8 import HOOK
from radiance_hooks.hooks.mxfp4_w4a8.linear import Mxfp4Repacker
from radiance_hooks.linears import describe
from radiance_hooks.linears.mxfp4 import Mxfp4
from radiance_hooks.toolkit import repacked


def prepare(layer: Any, context: LoadContext) -> str | None:
    linear = describe(layer)
    if not isinstance(linear, Mxfp4):
        return Unconcerned("the weights are not MXFP4")
    repacker = getattr(linear.kernel, "radiance_repacker", None)
    if not isinstance(repacker, Mxfp4Repacker):
        return "its kernel was chosen before the hook was installed"
    if reason := repacker.finish(linear):
        return reason
    if linear.backend == "hopper":
        repacked.protect(context.model, layer, HOOK)
    if repacker.why_portable:
        name = context.name.rpartition(".")[2]
        skipped(HOOK, f"a {name} takes the slower, portable GEMM: {repacker.why_portable}")
    if runtime.engine is not None:  # the back end shapes a compiled graph, and follows from the weights
        runtime.engine.ledgers[HOOK].decided([context.name, linear.backend])
    return None
