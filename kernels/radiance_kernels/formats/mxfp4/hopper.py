"""Packed MXFP4 on the Hopper pipeline. The decoded weights are wgmma's register operand."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from radiance_kernels.formats.mxfp4.fragments import decode, shift_layout
from radiance_kernels.gemm.epilogue import begin_by_row, finish_by_row
from radiance_kernels.gemm.hopper import Decoder
from radiance_kernels.gemm.pipeline import WARPS, shared_layout
from radiance_kernels.gemm.plans import Plan


@gluon.jit
def _step(
    stage: gl.tuple, q: gl.shared_memory_descriptor, total: gl.tensor, scales: gl.tuple, step: gl.tensor
) -> gl.tensor:
    COLUMNS: gl.constexpr = q.shape[0]
    DEPTH: gl.constexpr = q.shape[1]
    codes = stage[0].load(gl.BlockedLayout([1, 1, 4], [1, 1, 32], [WARPS, 1, 1], [2, 1, 0]))
    weights = decode(codes, stage[1].load(shift_layout(DEPTH)), DEPTH, COLUMNS)
    pending = hopper.warpgroup_mma(weights, q.permute([1, 0]), total, is_async=True)
    return hopper.warpgroup_mma_wait(0, [pending])


def decoder(plan: Plan, codes: torch.Tensor, exponents: torch.Tensor, row_scale: torch.Tensor) -> Decoder:
    tiles, warps = len(codes) // 16 * plan.slices, WARPS.value
    words, shifts = codes.view(tiles, -1, 128), exponents.view(tiles, -1).view(torch.int32)
    sources = (
        TensorDescriptor.from_tensor(words, [warps, plan.depth // 64, 128], shared_layout(0, 32, 3)),
        TensorDescriptor.from_tensor(shifts, [warps, plan.depth // 16], shared_layout(0, 32, 2)),
    )
    registers = -(-(plan.columns * 5 // 8 + plan.depth // 8 + 40) // 8) * 8
    return Decoder((begin_by_row, _step, finish_by_row), sources, row_scale, 64 // plan.slices, registers)
