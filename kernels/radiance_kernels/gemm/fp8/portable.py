"""Weights times activations of one type in plain Triton: FP8 with scales by row or by block, or 16 bits with none."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

_FEW_TOKENS, _ROWS = 16, 64


@triton.jit(do_not_specialize=["token_stride", "block_stride", "weight_stride", "tokens"])
def _fp8_gemm(
    out: tl.tensor,
    q: tl.tensor,
    token_scale: tl.tensor,
    token_stride: tl.tensor,
    block_stride: tl.tensor,
    weight: tl.tensor,
    weight_scale: tl.tensor,
    weight_stride: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    IN_BLOCKS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    row = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[None, :]
    if weight_scale is not None:
        token_scale += token * token_stride
        weight_scale += (row // 128 if IN_BLOCKS else row) * weight_stride
    total = tl.zeros((TOKENS, ROWS), tl.float32)
    for block in range(tl.cdiv(depth, 128)):
        column = block * 128 + tl.arange(0, 128)
        x = tl.load(q + token * depth + column[None, :], (token < tokens) & (column < depth)[None, :], 0.0)
        w = tl.load(weight + row * depth + column[:, None], (row < rows) & (column < depth)[:, None], 0.0)
        product = tl.dot(x, w)
        if IN_BLOCKS:
            product *= tl.load(token_scale + block * block_stride, token < tokens, 0.0)
            product *= tl.load(weight_scale + block, row < rows, 0.0)
        total += product
    if weight_scale is not None and not IN_BLOCKS:
        total = total * tl.load(weight_scale, row < rows, 0.0) * tl.load(token_scale, token < tokens, 0.0)
    if bias is not None:
        total += tl.load(bias + row, row < rows, 0.0).to(tl.float32)
    tl.store(out + token * rows + row, total.to(out.dtype.element_ty), (token < tokens) & (row < rows))


def multiply(
    out: Tensor, q: Tensor, scale: Any, weight: Tensor, weight_scale: Any, bias: Tensor | None
) -> None:
    """`weight_scale` is a vector with an entry for each row, or a matrix with one for each block."""
    tokens, rows = out.shape
    tile = _FEW_TOKENS if tokens <= _FEW_TOKENS else 64
    strides = (0, 0, 0) if scale is None else (*scale.stride(), weight_scale.stride(0))
    in_blocks = scale is not None and weight_scale.dim() == 2
    _fp8_gemm[triton.cdiv(tokens, tile), triton.cdiv(rows, _ROWS)](
        *(out, q, scale, *strides[:2], weight, weight_scale, strides[2], bias),
        *(tokens, rows, q.shape[1], in_blocks, tile, _ROWS),
    )
