"""Launches the Hopper pipeline. All that does not depend on the activations is worked out once."""

import math
from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from radiance_kernels.gemm.parts import in_parts
from radiance_kernels.gemm.pipeline import LOADER_REGISTERS, WARPS, shared_layout, wgmma_pipeline
from radiance_kernels.gemm.plans import Plan

FP8_LAYOUT = shared_layout(128, 8, 2)
_SHARED_BYTES = 227 * 1024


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


class Launch:
    def __init__(self, decoder: Decoder, plan: Plan, depth: int) -> None:
        self._plan, self._rows = plan, decoder.rows * plan.groups
        self._depth, self._box = depth // plan.slices, [plan.columns, plan.depth]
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
        sizes = [tokens * plan.slices, self._depth], [self._depth, 1]
        inputs = (None, None, None, q) if scale is None else (scale, *scale.stride(), None)

        def launch(target: Tensor, bias: Tensor | None) -> None:
            wgmma_pipeline[-(-tokens // plan.tokens), -(-rows // self._rows), plan.parts](
                *(target, TensorDescriptor(q, *sizes, self._box, self._layout), *inputs),
                *(bias, tokens, rows, *self._arguments),
                **self._options,
            )

        in_parts(launch, plan.parts, out, bias)
