"""The kernel class that vLLM's MXFP4 schemes call. They make one for each layer."""

from typing import Any

import torch
from vllm.model_executor.kernels.linear.mxfp4.base import MxFp4LinearKernel
from vllm.model_executor.layers.quantization.utils.quant_utils import QuantKey, kFp8DynamicTokenSym
from vllm.model_executor.utils import replace_parameter

from radiance_hooks import HookError, fired
from radiance_hooks.hooks.fp8_input import Input, per_token
from radiance_hooks.hooks.mxfp4_w4a8 import HOOK, backends, policy
from radiance_hooks.toolkit import compat
from radiance_kernels.gemm import mxfp4

PARAMETERS = ("weight", "weight_scale", "weight_row_scale")  # the fields of `mxfp4.Weights`


class W4A8Linear(MxFp4LinearKernel):
    def __init__(self, stock: Any) -> None:
        self.config, self.stock = stock.config, stock
        self.settings = policy.option_backend(), policy.is_humming_fp8(stock)
        self.most_tokens = policy.most_tokens()
        self.backend: backends.Backend | None = None
        self.why_portable: str | None = None
        self.rows = 0

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, None]:
        return True, None

    @classmethod
    def executed_activation_key(cls, activation_quant_key: QuantKey | None) -> QuantKey:
        return kFp8DynamicTokenSym

    def input_quant_key(self) -> QuantKey:
        return kFp8DynamicTokenSym

    def process_weights_after_loading(self, layer: Any) -> None:
        """A reload runs this again. Captured graphs then hold the first load's back end, so that one stays."""
        stored = mxfp4.Weights(layer.weight.data, layer.weight_scale.data.view(torch.uint8))
        if self.backend is None:
            self.backend, self.why_portable = backends.choose(*self.settings, stored, self.most_tokens)
        elif self.backend != "portable" and (reason := mxfp4.unfoldable(stored.codes, stored.exponents)):
            raise HookError(
                f"{HOOK} cannot reload {layer.prefix} exactly: {reason}. Restart with these weights"
            )
        self.rows = len(stored.codes)
        pads_input = self.backend == "humming" and stored.depth % 128
        if not pads_input and not compat.is_transformed(layer):
            layer._input_quant_key = kFp8DynamicTokenSym
        if self.backend == "humming":
            self.stock.process_weights_after_loading(layer)
        elif self.backend == "hopper":
            for name, tensor in zip(PARAMETERS, mxfp4.pack(stored.codes, stored.exponents), strict=True):
                replace_parameter(layer, name, tensor)
        else:
            layer.weight_scale.data = stored.exponents

    def apply_weights(self, layer: Any, x: Input, bias: torch.Tensor | None = None) -> torch.Tensor:
        fired(HOOK, site=self.backend)
        if self.backend == "humming" and isinstance(x, torch.Tensor):
            return self.stock.apply_weights(layer, x, bias)
        q, scale, dtype, leading = per_token(x)
        if self.backend == "humming":
            out = self._humming(layer, q, scale, bias)
        else:
            out = mxfp4.mxfp4_gemm(q, scale, weights_of(layer), bias, rows=self.rows, dtype=dtype)
        return out.view(*leading, self.rows)

    def _humming(
        self, layer: Any, q: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        """vLLM's own call would quantise the input again."""
        from vllm.model_executor.utils import get_live_param
        from vllm.utils.humming import humming_forward

        return humming_forward(
            self.stock.layer_config,
            inputs=q,
            input_scale=scale,
            weight=layer.weight,
            weight_scale=layer.weight_scale,
            weight_scale_2=get_live_param(layer, "weight_scale_2"),
            bias=getattr(layer, "zero_bias", None) if bias is None else layer.bias,
            locks=self.stock.locks,
            compute_config=self.stock.compute_config,
        )


def weights_of(layer: Any) -> mxfp4.Weights:
    return mxfp4.Weights(layer.weight, layer.weight_scale, getattr(layer, "weight_row_scale", None))
