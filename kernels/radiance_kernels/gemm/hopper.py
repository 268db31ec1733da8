"""Launches the Hopper pipeline. All that does not depend on the activations is worked out once."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from radiance_kernels.common.launch import await_inputs, target_of
from radiance_kernels.gemm.pipeline import LOADER_REGISTERS, WARPS, shared_layout, wgmma_pipeline
from radiance_kernels.gemm.plans import Plan

FP8_LAYOUT = shared_layout(128, 8, 2)
_SHARED_BYTES = 227 * 1024
_SUM_BLOCK = 1024


class Decoder(NamedTuple):
    """What a format brings to the pipeline, for one matrix under one plan."""

    functions: tuple[Any, Any, Any]  # BEGIN, STEP and FINISH: see `pipeline`
    weights: tuple[TensorDescriptor, ...]  # up to three. Their boxes are one group's share of a stage.
    weight_scale: Tensor | None
    rows: int  # of the result, for one group
    registers: int  # for a thread that multiplies
    blocks: int = 0  # of K, whose scales a group keeps in shared memory
    own_bytes: int = 0  # of shared memory that a group needs beside the stages
    input_bytes: int = 1  # of an activation: 1 for FP8, 2 for bf16 and fp16
    side: tuple[Tensor, ...] = ()  # reaches the three functions as `job.side`

    @property
    def weight_bytes(self) -> int:
        """Of one group's share of a stage."""
        return sum(math.prod(each.block_shape) * each.base.element_size() for each in self.weights)


@triton.jit(do_not_specialize=["tokens"])
def _sum_parts(
    out: tl.tensor,
    parts: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A second launch needs no counters that streams would share, and adds in a fixed order."""
    token = tl.program_id(0).to(tl.int64)
    row = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    total = tl.load(parts + token * rows + row, row < rows)
    for part in tl.static_range(1, PARTS):
        total += tl.load(parts + (part * tokens + token) * rows + row, row < rows)
    if bias is not None:
        total += tl.load(bias + row, row < rows).to(tl.float32)
    tl.store(out + token * rows + row, total.to(out.dtype.element_ty), row < rows)


class Launch:
    def __init__(self, decoder: Decoder, plan: Plan, depth: int) -> None:
        self._plan, self._rows = plan, decoder.rows * plan.groups
        self._depth, self._box = depth // plan.slices, [plan.columns, plan.depth]
        self._pdl = target_of(decoder.weights[0].base.device).pdl
        self._layout = shared_layout(128, 8 * decoder.input_bytes, 2)
        stage_bytes = plan.groups * decoder.weight_bytes + plan.columns * plan.depth * decoder.input_bytes
        # A plan that is borrowed from another shape may ask for more shared memory than is left.
        stages = min(plan.stages, (_SHARED_BYTES - plan.groups * decoder.own_bytes) // stage_bytes)
        scale = decoder.weight_scale
        self._arguments = (
            *(*decoder.weights, None, None)[:3],
            *(scale, None if scale is None else scale.stride(0), decoder.side or None),
            *(depth, -(-self._depth // (plan.depth * plan.parts))),
            *(*decoder.functions, decoder.rows, plan.slices, decoder.blocks),
            *(plan.groups, stages, stage_bytes, decoder.registers),
        )
        # Without a cap on the average, one program claims all of an SM's registers.
        average = (
            -(-(decoder.registers * plan.groups + LOADER_REGISTERS.value) // (8 * (plan.groups + 1))) * 8
        )
        cap = max(average, plan.columns // 2 + 32)  # ptxas wants room for a wgmma
        self._options = {"num_warps": WARPS.value, "maxnreg": cap, "launch_pdl": True}

    def __call__(self, out: Tensor, q: Tensor, scale: Tensor | None, bias: Tensor | None) -> None:
        """`q` is contiguous and aligned. `scale` is [tokens, 1 or blocks], with any strides, or None for 16 bits."""
        (tokens, rows), plan = out.shape, self._plan
        whole = plan.parts == 1
        target = out if whole else out.new_empty((plan.parts, tokens, rows), dtype=torch.float32)
        sizes = [tokens * plan.slices, self._depth], [self._depth, 1]
        inputs = (None, None, None, q) if scale is None else (scale, *scale.stride(), None)
        wgmma_pipeline[-(-tokens // plan.tokens), -(-rows // self._rows), plan.parts](
            *(target, TensorDescriptor(q, *sizes, self._box, self._layout), *inputs),
            *(bias if whole else None, tokens, rows, *self._arguments),
            **self._options,
        )
        if not whole:
            grid = tokens, -(-rows // _SUM_BLOCK)
            _sum_parts[grid](
                out, target, bias, tokens, rows, plan.parts, _SUM_BLOCK, self._pdl, launch_pdl=True
            )
