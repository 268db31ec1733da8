"""Compiles each kernel that a layer will need, and checks its result on this card and this Triton."""

import torch
from torch import Tensor

import radiance_kernels
from radiance_hooks import HookError, LoadContext
from radiance_hooks.hooks.mxfp4_w4a8 import HOOK
from radiance_kernels import reference
from radiance_kernels.gemm import mxfp4

_ROWS, _TOKENS = 16, 4  # that are checked
_LIMIT = 0.05  # of a result's usual size. Rounding is a tenth of this, and a wrong kernel twenty times it.
_warm: set[tuple[object, ...]] = set()


def warm_up(weights: mxfp4.Weights, bias: Tensor | None, rows: int, context: LoadContext) -> None:
    """vLLM's own warm-up leaves out token counts between its largest graph and its largest batch."""
    dtype = context.model_config.dtype
    kind = weights.codes.shape, weights.codes.dtype, rows, bias is None, dtype
    if kind in _warm:
        return
    try:
        for tokens in sorted({*mxfp4.token_buckets(weights), *radiance_kernels.TOKEN_BUCKETS}):
            if tokens <= context.vllm_config.scheduler_config.max_num_batched_tokens:
                try_out(weights, bias, rows, tokens, dtype)
    except Exception as error:  # the weights are repacked by now, so stock cannot take over
        raise HookError(
            f"the MXFP4 GEMM does not work here: {error}. Set RADIANCE_HOOK_{HOOK.upper()}=0 to serve without it"
        ) from error
    _warm.add(kind)


def try_out(weights: mxfp4.Weights, bias: Tensor | None, rows: int, tokens: int, dtype: torch.dtype) -> None:
    device = weights.codes.device
    generator = torch.Generator(device).manual_seed(0)
    x = torch.randn(tokens, weights.depth, dtype=dtype, device=device, generator=generator)
    q, scale = radiance_kernels.gate_mul_quant(x, None)
    actual = (
        mxfp4.mxfp4_gemm(q, scale, weights, bias, rows=rows, dtype=dtype)[-_TOKENS:, :_ROWS].cpu().double()
    )

    codes, exponents, row_scale, offset = (
        None if part is None else part[:_ROWS].cpu() for part in (*weights, bias)
    )
    first = mxfp4.Weights(codes, exponents, row_scale)  # type: ignore[arg-type]
    inputs = q[-_TOKENS:].cpu(), scale[-_TOKENS:].cpu(), first, offset
    expected = reference.mxfp4_gemm(*inputs, rows=min(rows, _ROWS), dtype=dtype).double()
    usual = (
        expected.norm() + mxfp4.dequantise(first).norm() * len(expected) ** 0.5 + torch.finfo(dtype).tiny * 20
    )
    if expected.isfinite().all() and not (actual - expected).norm() <= _LIMIT * usual:
        raise ArithmeticError(f"its result for {tokens} tokens and {rows} x {weights.depth} weights is wrong")
