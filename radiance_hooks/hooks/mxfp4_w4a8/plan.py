"""The post-load step: it reports each layer's back end, and compiles what serving will need."""

from typing import Any

import torch
from vllm.model_executor.kernels.linear.mxfp4.base import MxFp4LinearKernel

import radiance_kernels
from radiance_hooks import LoadContext, skipped
from radiance_hooks.engine import runtime
from radiance_hooks.hooks import compat
from radiance_hooks.hooks.mxfp4_w4a8 import HOOK
from radiance_hooks.hooks.mxfp4_w4a8.linear import W4A8Linear, weights_of
from radiance_kernels import mxfp4

_warm: set[tuple[Any, ...]] = set()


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
        runtime.engine.ledgers[HOOK].outcomes.append([context.name, kernel.backend])
    if kernel.backend != "humming" and not hasattr(layer, "radiance_columns"):  # gdn_merge warms those up
        warm_up(weights_of(layer), layer.bias, kernel.rows, context)
    return None


def warm_up(weights: mxfp4.Weights, bias: torch.Tensor | None, rows: int, context: LoadContext) -> None:
    """vLLM's own warm-up leaves out token counts between its largest graph and its largest batch."""
    dtype, device = context.model_config.dtype, weights.codes.device
    kind = weights.codes.shape, weights.codes.dtype, rows, bias is None, dtype
    if device.type != "cuda" or kind in _warm:
        return
    _warm.add(kind)
    for tokens in sorted({*mxfp4.token_buckets(weights), *radiance_kernels.TOKEN_BUCKETS}):
        if tokens <= context.vllm_config.scheduler_config.max_num_batched_tokens:
            x = torch.zeros(tokens, weights.depth, dtype=dtype, device=device)
            mxfp4.mxfp4_gemm(*radiance_kernels.gate_mul_quant(x, None), weights, bias, rows=rows, dtype=dtype)
