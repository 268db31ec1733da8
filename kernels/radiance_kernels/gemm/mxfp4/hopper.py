"""Launches the Hopper GEMM."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from radiance_kernels.common.launch import await_inputs
from radiance_kernels.gemm.mxfp4.layout import Weights
from radiance_kernels.gemm.mxfp4.plans import Plan
from radiance_kernels.gemm.mxfp4.wgmma import LOADER_REGISTERS, mxfp4_wgmma
from radiance_kernels.gemm.pipeline import WARPS, shared_layout

_SUM_BLOCK = 1024


@triton.jit(do_not_specialize=["tokens"])
def _sum_parts(
    out: tl.tensor,
    parts: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A second launch needs no counters that streams would share, and adds in a fixed order."""
    token = tl.program_id(0).to(tl.int64)
    row = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(True)
    total = tl.load(parts + token * rows + row, row < rows)
    for part in tl.static_range(1, PARTS):
        total += tl.load(parts + (part * tokens + token) * rows + row, row < rows)
    if bias is not None:
        total += tl.load(bias + row, row < rows).to(tl.float32)
    tl.store(out + token * rows + row, total.to(out.dtype.element_ty), row < rows)


def multiply(
    out: Tensor, q: Tensor, scale: Tensor, weights: Weights, bias: Tensor | None, plan: Plan
) -> None:
    tokens, rows = out.shape
    tiles, depth, warps = len(weights.codes) // 16 * plan.slices, weights.depth // plan.slices, WARPS.value
    words, shifts = weights.codes.view(tiles, -1, 128), weights.exponents.view(tiles, -1).view(torch.int32)
    sources = (
        TensorDescriptor.from_tensor(words, [warps, plan.depth // 64, 128], shared_layout(0, 32, 3)),
        TensorDescriptor.from_tensor(shifts, [warps, plan.depth // 16], shared_layout(0, 32, 2)),
        TensorDescriptor.from_tensor(q.view(-1, depth), [plan.columns, plan.depth], shared_layout(128, 8, 2)),
    )
    whole = plan.parts == 1
    target = out if whole else out.new_empty((plan.parts, tokens, rows), dtype=torch.float32)
    sizes = tokens, rows, -(-depth // (plan.depth * plan.parts))
    registers, average = _registers(plan)
    mxfp4_wgmma[-(-tokens // plan.tokens), -(-tiles // (warps * plan.groups)), plan.parts](
        *(target, *sources, weights.row_scale, scale, bias if whole else None, *sizes),
        *(plan.stages, plan.slices, plan.groups, registers),
        num_warps=warps,
        maxnreg=average,
        launch_pdl=True,
    )
    if not whole:
        grid = tokens, -(-rows // _SUM_BLOCK)
        _sum_parts[grid](out, target, bias, tokens, rows, plan.parts, _SUM_BLOCK, launch_pdl=True)


def _registers(plan: Plan) -> tuple[int, int]:
    """For a thread that multiplies, and on average. Without that cap, one program claims all of an SM's."""
    needed = -(-(plan.columns * 5 // 8 + plan.depth // 8 + 40) // 8) * 8
    average = -(-(needed * plan.groups + LOADER_REGISTERS.value) // (8 * (plan.groups + 1))) * 8
    return needed, max(average, plan.columns // 2 + 32)  # ptxas wants room for one wgmma under the cap
