"""Decodes the checkpoint's layout in plain Triton. Every weight is exact in bfloat16."""

import triton
import triton.language as tl

from radiance_kernels.loading.nvfp4 import e2m1_as_half


@triton.jit
def decode(
    parts: tl.tuple,
    first_row: tl.tensor,
    start: tl.tensor,
    rows: tl.tensor,
    depth: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    codes, exponents = parts
    row = first_row + tl.arange(0, ROWS)[:, None]
    pair = start // DEPTH * (DEPTH // 2) + tl.arange(0, DEPTH // 2)[None, :]
    block = start // DEPTH * (DEPTH // 32) + tl.arange(0, DEPTH // 32)[None, :]
    pairs = tl.load(codes + row * (depth // 2) + pair, (row < rows) & (pair < depth // 2), 0).to(tl.int32)
    exponent = tl.load(exponents + row * (depth // 32) + block, (row < rows) & (block < depth // 32), 0)
    # The exponent 0 stands for 2^-127, which float32 holds as a subnormal.
    scale = tl.maximum(exponent.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    values = (e2m1_as_half(tl.interleave(pairs, pairs >> 4)) * 16384.0).reshape(ROWS, DEPTH // 32, 32)
    return (values * scale[:, :, None]).reshape(ROWS, DEPTH)
