"""The post-load steps. They say why a layer stayed with stock."""

from typing import Any

from radiance_hooks import KernelError, LoadContext
from radiance_hooks.binding import compat
from radiance_hooks.engine.errors import Unconcerned
from radiance_hooks.hooks.w4a16 import HOOK, experts, linear  # noqa: F401  # the seams hide an error in their import
from radiance_hooks.linears import describe
from radiance_hooks.linears.four_bit import FourBit
from radiance_hooks.linears.four_bit_experts import storage_of
from radiance_hooks.toolkit import repacked


def prepare(layer: Any, context: LoadContext) -> str | None:
    view = describe(layer)
    if not isinstance(view, FourBit):
        return Unconcerned("the weights are not INT4 or NVFP4 in a layout that the hook reads")
    repacker = getattr(view.kernel, "radiance_repacker", None)
    if reason := _unsupported(compat.method_of(layer)) if repacker is None else repacker.finish(view):
        return reason
    repacked.protect(context.model, layer, HOOK)
    return None


def report_experts(layer: Any, context: LoadContext) -> str | None:
    method = layer.quant_method
    if storage_of(method) is None:
        return Unconcerned("the routed experts are not in a 4-bit format that the hook reads")
    if getattr(method, "radiance_failed", False):
        raise KernelError(method.radiance_reason)
    if not hasattr(method, "radiance_experts"):
        return getattr(method, "radiance_reason", _unsupported(method))
    repacked.protect(context.model, layer, HOOK)
    return None


def _unsupported(method: Any) -> str:
    return f"the hook does not support {type(method).__name__}"
