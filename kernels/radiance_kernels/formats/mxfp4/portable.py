"""Decodes the checkpoint's layout in plain Triton. Every weight is exact in bfloat16."""

import triton
import triton.language as tl

from radiance_kernels.loading.nvfp4 import e2m1_as_half


@triton.jit
def decode(
    source: tl.tuple,
    held: tl.tuple,
    start: tl.tensor,
    DEPTH: tl.constexpr,
    DTYPE: tl.constexpr,
    REST: tl.constexpr,
) -> tl.tensor:
    codes, exponents, row, depth = source.parts[0], source.parts[1], held[0], source.depth
    ROWS: tl.constexpr = row.shape[0]
    pair = start // DEPTH * (DEPTH // 2) + tl.arange(0, DEPTH // 2)[None, :]
    block = start // DEPTH * (DEPTH // 32) + tl.arange(0, DEPTH // 32)[None, :]
    pairs = tl.load(codes + row * (depth // 2) + pair, pair < depth // 2, 0).to(tl.int32)
    exponent = tl.load(exponents + row * (depth // 32) + block, block < depth // 32, 0)
    # The exponent 0 stands for 2^-127, which float32 holds as a subnormal.
    scale = tl.maximum(exponent.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    values = (e2m1_as_half(tl.interleave(pairs, pairs >> 4)) * 16384.0).reshape(ROWS, DEPTH // 32, 32)
    return (values * scale[:, :, None]).reshape(ROWS, DEPTH)
