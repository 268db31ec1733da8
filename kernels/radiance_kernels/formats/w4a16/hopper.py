"""INT4 and NVFP4 on the Hopper pipeline. The decoded weights are wgmma's register operand."""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from radiance_kernels.formats.w4a16 import instructions
from radiance_kernels.formats.w4a16.layout import TILE_DEPTH, TILE_ROWS, ZERO_GROUP, Weights
from radiance_kernels.gemm import wide
from radiance_kernels.gemm.hopper import Decoder
from radiance_kernels.gemm.pipeline import WARPS, shared_layout
from radiance_kernels.gemm.plans import Plan

_REGISTERS = gl.constexpr((gl.int32,) * 4)
_INT4_BF16, _INT4_FP16 = (gl.constexpr(instructions.int4(is_bf16)) for is_bf16 in (True, False))
_NVFP4_BF16, _NVFP4_FP16 = (gl.constexpr(instructions.nvfp4(is_bf16)) for is_bf16 in (True, False))


@gluon.constexpr_function
def _pair_layout(count: int, in_span: int) -> gl.DistributedLinearLayout:
    """[WARPS, count] pairs. The four threads that share two rows all read those rows' pairs."""
    bits = [1 << bit for bit in range(count.bit_length() - 1)]
    lanes = [0, 0, in_span, 2 * in_span, 4 * in_span]
    registers = [[0, bit] for bit in bits if bit not in lanes]
    return gl.DistributedLinearLayout(
        registers, [[0, bit] for bit in lanes], [[1, 0], [2, 0]], [], [WARPS.value, count]
    )


@gluon.jit
def _load_pairs(plane: gl.shared_memory_descriptor, DEPTH: gl.constexpr) -> gl.tensor:
    """A stage of scales or zero points as int32 by thread: for each word of codes, the pair that it needs."""
    GROUP: gl.constexpr = DEPTH * 8 // plane.shape[1]
    IN_SPAN: gl.constexpr = 64 // GROUP if GROUP < 64 else 1
    SPANS: gl.constexpr = DEPTH // (GROUP * IN_SPAN)
    # warp, span, 64 columns, r, t, group, 16 columns
    SPREAD: gl.constexpr = gl.BlockedLayout(
        [1, 1, 1, 1, 1, 1, 1], [1, 1, 1, 8, 4, 1, 1], [WARPS, 1, 1, 1, 1, 1, 1], [6, 5, 4, 3, 2, 1, 0]
    )
    pairs = plane.load(_pair_layout(plane.shape[1], IN_SPAN)).to(gl.int32)
    pairs = gl.convert_layout(pairs.reshape([WARPS, SPANS, 1, 8, 1, IN_SPAN, 1]), SPREAD, assert_trivial=True)
    pairs += gl.zeros([WARPS, SPANS, DEPTH // 64 // SPANS, 8, 4, IN_SPAN, 4 // IN_SPAN], gl.int32, SPREAD)
    return gl.convert_layout(
        pairs.reshape([WARPS, DEPTH // 64, 8, 4, 4]), wide.BY_THREAD, assert_trivial=True
    )


@gluon.jit
def _int4_step(
    stage: gl.tuple, x: gl.shared_memory_descriptor, total: gl.tensor, by_row: gl.tensor, step: gl.tensor
) -> gl.tensor:
    words, scales = wide.load_by_thread(stage[0]), _load_pairs(stage[1], x.shape[1])
    if len(stage) == 3:
        zeros = _load_pairs(stage[2], x.shape[1])
    else:
        zeros = gl.full(words.shape, 0x88, gl.int32, wide.BY_THREAD)
    DECODE: gl.constexpr = _INT4_BF16 if x.dtype == gl.bfloat16 else _INT4_FP16
    operand = gl.inline_asm_elementwise(
        DECODE, "=r,=r,=r,=r,r,r,r", [words, scales, zeros], _REGISTERS, True, 1
    )
    return wide.multiply(operand, x, total)


@gluon.jit
def _nvfp4_step(
    stage: gl.tuple, x: gl.shared_memory_descriptor, total: gl.tensor, by_row: gl.tensor, step: gl.tensor
) -> gl.tensor:
    words, scales = wide.load_by_thread(stage[0]), _load_pairs(stage[1], x.shape[1])
    DECODE: gl.constexpr = _NVFP4_BF16 if x.dtype == gl.bfloat16 else _NVFP4_FP16
    operand = gl.inline_asm_elementwise(DECODE, "=r,=r,=r,=r,r,r", [words, scales], _REGISTERS, True, 1)
    return wide.multiply(operand, x, total)


def decoder(plan: Plan, weights: Weights) -> Decoder:
    tiles, warps = len(weights.codes) // TILE_ROWS * plan.slices, WARPS.value

    def plane(values: Tensor, pair: torch.dtype, group: int) -> TensorDescriptor:
        box, layout = [warps, plan.depth // group * 8], shared_layout(0, 8 * pair.itemsize, 2)
        return TensorDescriptor.from_tensor(values.view(tiles, -1).view(pair), box, layout)

    is_int4 = weights.row_scale is None
    words, box = weights.codes.view(tiles, -1, 128), [warps, plan.depth // TILE_DEPTH, 128]
    sources = (
        TensorDescriptor.from_tensor(words, box, shared_layout(0, 32, 3)),
        plane(weights.scales, torch.int32 if is_int4 else torch.int16, weights.group),
        *(() if weights.zeros is None else (plane(weights.zeros, torch.uint8, ZERO_GROUP),)),
    )
    functions = wide.begin, _int4_step if is_int4 else _nvfp4_step, wide.finish
    registers = -(-(plan.columns // 2 + plan.depth // 4 + 48) // 8) * 8
    rows = warps * TILE_ROWS // plan.slices
    return Decoder(
        functions, sources, weights.row_scale, rows, registers, own_bytes=wide.EPILOGUE_BYTES, input_bytes=2
    )
