"""Handing FP8 activations to a linear: what it accepts, and the object that carries them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8Dynamic128Sym, kFp8DynamicTokenSym

import radiance_hooks
import radiance_kernels
from radiance_hooks.toolkit import compat

# These three are public under this module's name too.
from radiance_hooks.toolkit.auto import MEASURED_CAPABILITY as MEASURED_CAPABILITY
from radiance_hooks.toolkit.auto import unless_forced as unless_forced
from radiance_hooks.toolkit.auto import unmeasured as unmeasured

Input: TypeAlias = "torch.Tensor | QuantizedActivation"


@dataclass(slots=True)
class Activation(QuantizedActivation):
    """Also answers what a GDN layer asks of its input, and can carry the unquantised values along."""

    plain: torch.Tensor | None

    @property
    def dtype(self) -> torch.dtype:
        return self.orig_dtype

    @property
    def device(self) -> torch.device:
        return self.data.device

    def size(self, dim: int) -> int:
        return self.data.size(dim)


@dataclass(frozen=True)
class Scheme:
    """One scale per token, or one per `group_size` columns."""

    group_size: int | None

    def carry(
        self, q: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype, plain: torch.Tensor | None = None
    ) -> Activation:
        key = kFp8DynamicTokenSym if self.group_size is None else kFp8Dynamic128Sym
        return Activation(q, scale, dtype, q.shape, key, plain)


def per_token(
    x: Input, quantise: Callable[..., tuple[torch.Tensor, torch.Tensor]] | None = None
) -> tuple[torch.Tensor, torch.Tensor, torch.dtype, tuple[int, ...]]:
    """A linear's input as [M, K] codes and [M, 1] scales, with its original dtype and leading sizes."""
    if isinstance(x, QuantizedActivation):
        if x.quant_key != kFp8DynamicTokenSym:
            raise ValueError(f"the linear takes per-token FP8, not {x.quant_key}")
        return x.data.flatten(0, -2), x.scale.reshape(-1, 1), x.orig_dtype, tuple(x.data.shape[:-1])
    rows = x.reshape(-1, x.shape[-1])
    if quantise is None:
        q, scale = radiance_kernels.gate_mul_quant(rows if rows.stride(1) == 1 else rows.contiguous(), None)
    else:
        q, scale = quantise(rows)
    return q, scale, x.dtype, tuple(x.shape[:-1])


def scheme_for(hook: str, linear: Any, label: str, context: radiance_hooks.LoadContext) -> Scheme | str:
    """How `hook` is to quantise for a linear, or why it must not."""
    scheme = accepted_by(linear, label)
    return scheme if isinstance(scheme, str) else obstacle(context) or unmeasured(hook) or scheme


def obstacle(context: radiance_hooks.LoadContext) -> str | None:
    """Why no layer of this model can take activations from our kernels."""
    if context.vllm_config.lora_config is not None:
        return "LoRA is enabled, and its adapters read unquantised activations"
    return cannot_run(context.vllm_config, context.model_config)


def cannot_run(vllm_config: Any, model_config: Any) -> str | None:
    if model_config.dtype not in (torch.bfloat16, torch.float16):
        return f"the activations are {model_config.dtype}, not bfloat16 or float16"
    return radiance_kernels.unsupported_reason(vllm_config.device_config.device)


def accepted_by(linear: Any, label: str) -> Scheme | str:
    key = compat.input_quant_key(linear)
    if getattr(linear, "input_scale_ub", None) is not None:
        return f"{label} caps its activation scales"
    if key == kFp8DynamicTokenSym:
        return Scheme(None)
    if key == kFp8Dynamic128Sym and linear.input_size_per_partition % 128 == 0:
        return Scheme(128)
    if type(linear.quant_method).__name__ == "UnquantizedLinearMethod":
        return f"{label} is not quantised"
    if key is None:
        method = compat.method_of(linear)
        kernel = type(getattr(method, "fp8_linear", method)).__name__
        return f"{label} runs on {kernel}, which does not take quantised input"
    return f"{label} takes {key}, not per-token or 1x128 FP8"
