"""The kernel class that vLLM's INT4 and NVFP4 methods call. Each layer has its own."""

from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config

from radiance_hooks import HookError, KernelError, LoadContext, fired
from radiance_hooks.hooks.w4a16 import HOOK, check, policy
from radiance_hooks.linears import four_bit
from radiance_hooks.linears.four_bit import FourBit, Served
from radiance_hooks.linears.int4 import Int4
from radiance_hooks.linears.nvfp4 import Nvfp4
from radiance_hooks.toolkit import obstacles
from radiance_kernels.gemm.w4a16 import UnpackableError, W4A16Gemm


def take_over(method: Any, layer: Any) -> None:
    """A reload runs this again. Captured graphs then hold the first load's kernel, so that one stays."""
    linear = Int4.of(layer) or Nvfp4.of(layer)
    if linear is None or hasattr(linear.stock, "radiance_reason"):
        return
    if not isinstance(linear.kernel, Served):
        context = obstacles.context_before_loading(get_current_vllm_config())
        if reason := policy.objection(linear, context):
            linear.stock.radiance_reason = reason  # the post-load step reports it
            return
        method.kernel = W4A16Linear(method, linear, context)
    method.kernel.shard_scales = linear.shard_scales()


class W4A16Linear(Served):
    def __init__(self, method: Any, linear: FourBit, context: LoadContext) -> None:
        self.stock, self.config = linear.stock, linear.stock.config
        self._method, self._view, self._context = method, type(linear), context
        self.names, self.site = linear.names, linear.NAME
        self.shard_scales: Tensor | None = None  # only while the layer loads
        self.rows = 0  # until the first load
        self.gemm: W4A16Gemm | None = None  # the post-load step binds it

    def input_quant_key(self) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        linear, shard_scales, self.shard_scales = self._view(layer, self), self.shard_scales, None
        try:
            weights, rows = linear.pack(shard_scales)
            if not self.rows:
                if reason := policy.why_slower(weights, rows, self._context):
                    return self._leave(layer, reason)
                check.verify(linear, weights, rows, self._context)
        except (UnpackableError, KernelError) as error:
            if self.rows:
                raise HookError(
                    f"{HOOK} cannot reload {layer.prefix}: {error}. Restart with these weights"
                ) from error
            return self._leave(layer, str(error), failed=isinstance(error, KernelError))
        self.rows = rows
        return linear.store(weights)

    def _leave(self, layer: Any, reason: str, failed: bool = False) -> None:
        self.stock.radiance_reason, self.stock.radiance_failed = reason, failed
        self._method.kernel = self.stock
        self.stock.process_weights_after_loading(layer)

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        fired(HOOK, site=self.site)
        weights = four_bit.weights_of(layer, self.names)
        out = four_bit.multiply(x.reshape(-1, x.shape[-1]), self.rows, bias, *weights)
        return out.view(*x.shape[:-1], self.rows)
