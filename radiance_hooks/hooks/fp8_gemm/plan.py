"""The post-load step. It returns why a linear stays as it is, or compiles and checks its kernels."""

from typing import Any

import torch
from vllm import envs
from vllm.model_executor.kernels.linear.scaled_mm.cutlass import CutlassFP8ScaledMMLinearKernel
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8DynamicTokenSym

from radiance_hooks import LoadContext
from radiance_hooks.hooks.fp8_gemm import HOOK
from radiance_hooks.hooks.fp8_gemm.site import FewTokens
from radiance_hooks.hooks.fp8_input import cannot_run
from radiance_hooks.toolkit import compat
from radiance_hooks.toolkit.auto import unless_forced
from radiance_kernels import reference
from radiance_kernels.common.support import is_hopper
from radiance_kernels.gemm import fp8

_CHECKED_ROWS = 64
_LIMIT = 0.05  # of the result's size. Rounding is a twentieth of this.
_checked: set[tuple[object, ...]] = set()


def take_over(linear: Any, context: LoadContext) -> str | None:
    kernel = compat.kernel_of(linear, CutlassFP8ScaledMMLinearKernel)
    if kernel is None:
        return "the linear is not FP8 on CUTLASS, with a scale for each row or for the whole"
    if reason := _model_obstacle(context) or cannot_run(context.vllm_config, context.model_config):
        return reason
    weight, weight_scale = (getattr(linear, name) for name in kernel.layer_param_names[:2])
    depth = getattr(linear, "input_size_per_partition", linear.input_size)  # a replicated linear has no parts
    if weight.shape != (depth, kernel.logical_output_size):
        return "its weights are padded"
    if not is_hopper(weight.device):
        return "the GEMM runs on Hopper cards only"
    per_token = kernel.config.activation_quant_key == kFp8DynamicTokenSym
    if not per_token and (reason := unless_forced(HOOK, "its gain is measured with per-token scales only")):
        return reason
    for bias in {None, linear.bias}:  # a row-parallel linear adds its bias on one rank only
        try_out(weight.T, weight_scale, bias, context.model_config.dtype)
    kernel.radiance_few_tokens = FewTokens()
    return None


def _model_obstacle(context: LoadContext) -> str | None:
    config = context.vllm_config
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set, and the GEMM depends on the batch"
    if compat.offloads_weights(config):
        return "weights are offloaded, and our GEMM reads them early"
    if not config.compilation_config.cudagraph_mode:
        return "it gains only under CUDA graphs, which are off"
    if compat.is_compiled(context.model):
        return "the model is compiled into one graph for all token counts"
    return None


def try_out(
    weight: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype
) -> None:
    """Nothing can compile during a capture. An error here leaves the linear to CUTLASS."""
    kind = weight.shape, bias is None, dtype
    if kind in _checked:
        return
    generator = torch.Generator(weight.device).manual_seed(0)
    by_row = scales.reshape(-1).expand(len(weight))
    for tokens in fp8.TOKEN_BUCKETS:
        x = torch.randn(tokens, weight.shape[1], device=weight.device, generator=generator)
        inputs = x.to(weight.dtype), x.new_ones(tokens, 1)
        actual = fp8.fp8_gemm(*inputs, weight, scales, bias, dtype=dtype)[:, -_CHECKED_ROWS:].cpu().double()
        last = (None if part is None else part[-_CHECKED_ROWS:].cpu() for part in (weight, by_row, bias))
        expected = reference.fp8_gemm(*(part.cpu() for part in inputs), *last, dtype=dtype).double()
        if expected.isfinite().all() and not (actual - expected).norm() <= _LIMIT * expected.norm():
            raise ArithmeticError(f"the result for {tokens} tokens and {list(weight.shape)} weights is wrong")
    _checked.add(kind)
