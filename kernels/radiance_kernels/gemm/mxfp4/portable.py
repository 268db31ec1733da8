"""The GEMM on the checkpoint's own layout, in plain Triton. It is exact for any block scales.

Every MXFP4 weight and every FP8 activation is a bf16 number, so both are widened and multiplied as such.
"""

import triton
import triton.language as tl
from torch import Tensor

from radiance_kernels.gemm.mxfp4.layout import Weights
from radiance_kernels.loading.nvfp4 import e2m1_as_half

_FEW_TOKENS = 16
TOKEN_BUCKETS = (1, _FEW_TOKENS + 1)


@triton.jit(do_not_specialize=["tokens"])
def _mxfp4_gemm(
    out: tl.tensor,
    q: tl.tensor,
    token_scale: tl.tensor,
    codes: tl.tensor,
    exponents: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    row = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    line, is_row = row[:, None], (row < rows)[:, None]
    total = tl.zeros((TOKENS, ROWS), tl.float32)
    for step in range(tl.cdiv(depth, DEPTH)):
        column = step * DEPTH + tl.arange(0, DEPTH)[None, :]
        pair = step * (DEPTH // 2) + tl.arange(0, DEPTH // 2)[None, :]
        block = step * (DEPTH // 32) + tl.arange(0, DEPTH // 32)[None, :]
        x = tl.load(q + token * depth + column, (token < tokens) & (column < depth), 0.0)
        pairs = tl.load(codes + line * (depth // 2) + pair, is_row & (pair < depth // 2), 0).to(tl.int32)
        exponent = tl.load(exponents + line * (depth // 32) + block, is_row & (block < depth // 32), 0)
        # The exponent 0 stands for 2^-127, which float32 holds as a subnormal.
        scale = tl.maximum(exponent.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
        values = (e2m1_as_half(tl.interleave(pairs, pairs >> 4)) * 16384.0).reshape(ROWS, DEPTH // 32, 32)
        weights = (values * scale[:, :, None]).reshape(ROWS, DEPTH).to(tl.bfloat16)
        total = tl.dot(x.to(tl.float32).to(tl.bfloat16), weights.T, total)
    total *= tl.load(token_scale + token, token < tokens, 0.0)
    if bias is not None:
        total += tl.load(bias + row, row < rows, 0.0).to(tl.float32)[None, :]
    inside = (token < tokens) & (row < rows)[None, :]
    tl.store(out + token * rows + row[None, :], total.to(out.dtype.element_ty), inside)


def multiply(out: Tensor, q: Tensor, scale: Tensor, weights: Weights, bias: Tensor | None) -> None:
    tokens, rows = out.shape
    tile = (_FEW_TOKENS, 64, 256) if tokens <= _FEW_TOKENS else (64, 128, 128)
    grid = triton.cdiv(tokens, tile[0]), triton.cdiv(rows, tile[1])
    inputs = q, scale, weights.codes, weights.exponents, bias
    _mxfp4_gemm[grid](out, *inputs, tokens, rows, weights.depth, *tile, num_stages=2)
