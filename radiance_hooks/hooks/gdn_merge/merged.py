"""The merged GEMM for each weight format, and how two linears' parameters come to share its buffers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from vllm import _custom_ops
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation

from radiance_hooks import fired
from radiance_hooks.hooks.fp8_gemm.site import FewTokens
from radiance_hooks.hooks.fp8_input import Input, per_token
from radiance_hooks.hooks.gdn_merge import HOOK
from radiance_kernels.gemm import mxfp4


@dataclass
class Tally:
    """Shared by a model's layers."""

    layers: int = 0


@dataclass
class Merged:
    format: str
    gemm: Callable[[Input], torch.Tensor]
    tally: Tally

    def project(self, x: Input, quantised: QuantizedActivation | None) -> torch.Tensor:
        """`x` is what `in_proj_ba` would have read. `quantised`, if given, is the same for `in_proj_qkvz`."""
        each = (
            1 if self.format == "16-bit" or isinstance(x, QuantizedActivation) else 2
        )  # its own quantisation
        fired(HOOK, site=self.format, layers=self.tally.layers, launches_saved=each * self.tally.layers)
        return self.gemm(x if quantised is None else quantised)


@dataclass
class PlainGemm:
    weight: torch.Tensor
    stock: Callable[..., torch.Tensor]

    def __call__(self, x: Input) -> torch.Tensor:
        return self.stock(None, x, self.weight, None)


@dataclass
class Fp8Gemm:
    weight: torch.Tensor
    weight_scale: torch.Tensor
    quantise: Callable[..., tuple[torch.Tensor, torch.Tensor]]  # stock's, so that the codes are too
    few_tokens: FewTokens | None = None

    def __call__(self, x: Input) -> torch.Tensor:
        q, scale, dtype, _ = per_token(x, self.quantise)
        if self.few_tokens is not None and self.few_tokens.takes(q):
            return self.few_tokens.multiply(q, scale, self.weight, self.weight_scale, None, dtype)
        return _custom_ops.cutlass_scaled_mm(q, self.weight, scale, self.weight_scale, dtype)


@dataclass
class Mxfp4Gemm:
    codes: torch.Tensor
    exponents: torch.Tensor
    row_scale: torch.Tensor | None = None

    @property
    def weights(self) -> mxfp4.Weights:
        return mxfp4.Weights(self.codes, self.exponents, self.row_scale)

    def __call__(self, x: Input) -> torch.Tensor:
        q, scale, dtype, _ = per_token(x)
        return mxfp4.mxfp4_gemm(q, scale, self.weights, dtype=dtype)


def share(linears: tuple[Any, Any], name: str, transposed: bool = False) -> torch.Tensor:
    """Join both linears' parameters of this name by output row, and make them views of the result."""

    def by_row(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.T if transposed else tensor

    parameters = [getattr(linear, name) for linear in linears]
    parts = [by_row(parameter.data) for parameter in parameters]
    joined = parts[0].new_empty(sum(map(len, parts)), *parts[0].shape[1:])
    for parameter, part, view in zip(
        parameters, parts, joined.split([len(part) for part in parts]), strict=True
    ):
        parameter.data = by_row(view.copy_(part))
    return by_row(joined)
