"""The kernel class that vLLM's MXFP4 schemes call. They make one for each layer."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.kernels.linear.mxfp4.base import MxFp4LinearKernel
from vllm.model_executor.layers.quantization.utils.quant_utils import QuantKey
from vllm.model_executor.utils import replace_parameter

from radiance_hooks import HookError, KernelError, fired
from radiance_hooks.hooks.mxfp4_w4a8 import HOOK, backends, policy
from radiance_hooks.linears.gemm import Gemm
from radiance_hooks.linears.inputs import PER_TOKEN, Input
from radiance_hooks.linears.mxfp4 import PARAMETERS, Mxfp4Gemm, Served, checked_gemm, humming_gemm, weights_of
from radiance_hooks.toolkit import compat, obstacles
from radiance_kernels.gemm import mxfp4


class W4A8Linear(Served, MxFp4LinearKernel):
    def __init__(self, stock: Any) -> None:
        self.config, self.stock = stock.config, stock
        self.settings = policy.option_backend(), policy.is_humming_fp8(stock)
        self.most_tokens = policy.most_tokens()
        self.context = obstacles.context_before_loading(get_current_vllm_config())
        self.why_portable: str | None = None
        self.failure: str | None = None  # why the layer is left to `stock`
        self.radiance_gemm: Gemm | None = None  # the post-load step binds it

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, None]:
        return True, None

    @classmethod
    def executed_activation_key(cls, activation_quant_key: QuantKey | None) -> QuantKey:
        return PER_TOKEN.key

    def input_quant_key(self) -> QuantKey | None:
        return getattr(self.stock, "input_quant_key", lambda: None)() if self.failure else PER_TOKEN.key

    def process_weights_after_loading(self, layer: Any) -> None:
        """A reload runs this again. Captured graphs then hold the first load's back end, so that one stays."""
        try:
            if not self.failure:
                self._convert(layer)
        except KernelError as error:
            self.backend, self.failure = None, str(error)
            layer._input_quant_key = self.input_quant_key()
        if self.backend in (None, "humming"):
            self.stock.process_weights_after_loading(layer)

    def _convert(self, layer: Any) -> None:
        stored = mxfp4.Weights(layer.weight.data, layer.weight_scale.data.view(torch.uint8))
        if self.backend is None:
            self.backend, self.why_portable = backends.choose(*self.settings, stored, self.most_tokens)
        elif self.backend != "portable" and (reason := mxfp4.unfoldable(stored.codes, stored.exponents)):
            raise HookError(
                f"{HOOK} cannot reload {layer.prefix} exactly: {reason}. Restart with these weights"
            )
        self.rows = len(stored.codes)
        if self.backend != "humming":
            weights: Any = mxfp4.pack(*stored[:2]) if self.backend == "hopper" else stored[:2]
            checked_gemm(
                weights, self.rows, {None, layer.bias}, self.context
            )  # while stock can still take over
            if self.backend == "hopper":
                for name, tensor in zip(PARAMETERS, weights, strict=True):
                    replace_parameter(layer, name, tensor)
            else:
                layer.weight_scale.data = stored.exponents
        pads_input = self.backend == "humming" and stored.depth % 128
        if not pads_input and not compat.is_transformed(layer):
            layer._input_quant_key = PER_TOKEN.key

    def apply_weights(self, layer: Any, x: Input, bias: torch.Tensor | None = None) -> torch.Tensor:
        if self.failure:
            return self.stock.apply_weights(layer, x, bias)
        fired(HOOK, site=self.backend)
        if self.backend == "humming" and isinstance(x, torch.Tensor):
            return self.stock.apply_weights(layer, x, bias)
        q, scale, dtype, leading = PER_TOKEN.unpack(x)
        if self.backend == "humming":
            out = humming_gemm(self.stock, layer, q, scale, bias)
        elif self.radiance_gemm is None:  # a loader that runs no post-load steps
            out = Mxfp4Gemm.unbound(q, scale, weights_of(layer, self.backend), bias, self.rows, dtype)
        else:
            out = self.radiance_gemm(q, scale, weights_of(layer, self.backend), bias)
        return out.view(*leading, self.rows)
