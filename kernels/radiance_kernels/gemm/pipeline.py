"""What the Gluon GEMMs share: dependent launch, and the ring of stages that TMA fills."""

import functools

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

WARPS = gl.constexpr(4)  # that issue one wgmma together
barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # its name in Triton 3.6
shared_layout = functools.cache(gl.NVMMASharedLayout)


@gluon.constexpr_function
def accumulator_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [WARPS.value, 1], [16, columns, 32])


@gluon.jit
def await_inputs() -> None:
    """Wait for the previous kernel, and only then let the next start: no chain of early starts passes a GEMM."""
    gl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], gl.int32, False, 1)
    gl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], gl.int32, False, 1)


@gluon.jit
def advance(slot: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> gl.tuple:
    wraps = slot == STAGES - 1
    return gl.where(wraps, 0, slot + 1), phase ^ wraps.to(gl.int32)
