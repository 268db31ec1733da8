"""FP8 with a scale for each row on the Hopper pipeline. wgmma reads the weights as they are stored."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from radiance_kernels.gemm.epilogue import begin_by_row, finish_by_row
from radiance_kernels.gemm.hopper import FP8_LAYOUT, Decoder
from radiance_kernels.gemm.plans import Plan

_ROWS = 64


@gluon.jit
def _step(
    stage: gl.tuple, q: gl.shared_memory_descriptor, total: gl.tensor, scales: gl.tuple, step: gl.tensor
) -> gl.tensor:
    """The tensor cores keep few bits of an FP8 sum, so each stage starts one of its own."""
    LAYOUT: gl.constexpr = total.type.layout
    zeros = gl.zeros(total.shape, gl.float32, LAYOUT)
    pending = hopper.warpgroup_mma(stage[0], q.permute([1, 0]), zeros, use_acc=False, is_async=True)
    return total + hopper.warpgroup_mma_wait(0, [pending])


def decoder(plan: Plan, weight: Tensor, by_row: Tensor) -> Decoder:
    source = TensorDescriptor.from_tensor(weight, [_ROWS, plan.depth], FP8_LAYOUT)
    functions = begin_by_row, _step, finish_by_row
    return Decoder(
        functions, (source,), by_row, _ROWS, plan.columns + 56, own_bytes=1024 + 128 * plan.columns
    )
