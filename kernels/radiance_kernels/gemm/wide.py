"""Gluon device code for formats that decode their weights in registers and multiply them by 16-bit activations.

A warp holds a tile of 16 rows. For every 16 columns, thread `4 * r + t` gives wgmma four registers. Each holds
two neighbouring weights, the first in its low half:

    register    0     1         2         3
    row         r     r + 8     r         r + 8
    column      2t    2t        2t + 8    2t + 8

Tensors "by thread" have the shape [warp, 64 columns, r, t, 16 columns], so that one 16-byte load gives a
thread a word for each 16 of 64 columns.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from radiance_kernels.gemm.epilogue import store, sum_slices
from radiance_kernels.gemm.pipeline import WARPS, Job, accumulator_layout, await_inputs

EPILOGUE_BYTES = 3072  # of shared memory, for a group
BY_THREAD = gl.constexpr(
    gl.BlockedLayout([1, 1, 1, 1, 4], [1, 1, 8, 4, 1], [WARPS.value, 1, 1, 1, 1], [4, 3, 2, 1, 0])
)


@gluon.jit
def load_by_thread(plane: gl.shared_memory_descriptor) -> gl.tensor:
    """A stage of int32 [warp, 64 columns, 128], by thread."""
    words = plane.load(gl.BlockedLayout([1, 1, 4], [1, 1, 32], [WARPS, 1, 1], [2, 1, 0]))
    return gl.convert_layout(words.reshape([WARPS, plane.shape[1], 8, 4, 4]), BY_THREAD, assert_trivial=True)


@gluon.jit
def multiply(registers: gl.tuple, x: gl.shared_memory_descriptor, total: gl.tensor) -> gl.tensor:
    """Add a stage's product to `total`. `registers` are four int32 tensors by thread."""
    pairs = gl.join(gl.join(registers[0], registers[2]), gl.join(registers[1], registers[3]))
    # Repeating each register gives the tensor the shape of the weights. The `mov`, which compiles to nothing,
    # then reads one copy as the two.
    pairs = gl.join(pairs, pairs).permute([0, 6, 2, 1, 4, 5, 3, 7]).reshape([WARPS * 16, x.shape[1]])
    pairs = gl.convert_layout(pairs, gl.DotOperandLayout(0, total.type.layout, 2), assert_trivial=True)
    weights = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [pairs], x.dtype, True, 2)
    pending = hopper.warpgroup_mma(weights, x.permute([1, 0]), total, is_async=True)
    return hopper.warpgroup_mma_wait(0, [pending])


@gluon.jit
def begin(
    job: Job,
    first_row: gl.tensor,
    first_token: gl.tensor,
    COLUMNS: gl.constexpr,
    DEPTH: gl.constexpr,
    SLICES: gl.constexpr,
    BLOCKS: gl.constexpr,
) -> gl.tuple:
    """Reads the scale of each row, if the format has one."""
    LAYOUT: gl.constexpr = accumulator_layout(COLUMNS, 16)
    line = gl.arange(0, WARPS * 16, gl.SliceLayout(1, LAYOUT))
    row = first_row + line // (16 * SLICES) * 16 + line % 16
    if job.weight_scale is None:
        by_row = gl.full([WARPS * 16], 1.0, gl.float32, gl.SliceLayout(1, LAYOUT))
    else:
        by_row = gl.load(job.weight_scale + row * job.weight_stride, row < job.rows, 0.0)
    await_inputs()
    return gl.zeros([WARPS * 16, COLUMNS], gl.float32, LAYOUT), by_row


@gluon.jit
def finish(
    job: Job,
    total: gl.tensor,
    by_row: gl.tensor,
    first_row: gl.tensor,
    first_token: gl.tensor,
    SLICES: gl.constexpr,
) -> None:
    store(job, sum_slices(total * by_row[:, None], SLICES), first_row, first_token)
