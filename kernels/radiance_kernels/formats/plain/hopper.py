"""16-bit weights on the Hopper pipeline. wgmma reads them as they are stored."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from radiance_kernels.gemm import wide
from radiance_kernels.gemm.hopper import Decoder
from radiance_kernels.gemm.pipeline import shared_layout
from radiance_kernels.gemm.plans import Plan

_ROWS = 64


@gluon.jit
def _step(
    stage: gl.tuple, x: gl.shared_memory_descriptor, total: gl.tensor, by_row: gl.tensor, step: gl.tensor
) -> gl.tensor:
    pending = hopper.warpgroup_mma(stage[0], x.permute([1, 0]), total, is_async=True)
    return hopper.warpgroup_mma_wait(0, [pending])


def decoder(plan: Plan, weight: Tensor) -> Decoder:
    source = TensorDescriptor.from_tensor(weight, [_ROWS, plan.depth], shared_layout(128, 16, 2))
    return Decoder(
        (wide.begin, _step, wide.finish),
        (source,),
        None,
        rows=_ROWS,
        registers=plan.columns + 56,
        own_bytes=1024 + 128 * plan.columns,
        input_bytes=2,
    )
