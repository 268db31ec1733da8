"""FP8 in blocks of 128 x 128 on the Hopper pipeline.

Each block of K has a sum of its own, which is then multiplied by the block's scale and the token's. A group
works out those products once, and keeps them in shared memory.
"""

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from radiance_kernels.gemm.epilogue import store
from radiance_kernels.gemm.hopper import FP8_LAYOUT, Decoder
from radiance_kernels.gemm.pipeline import WARPS, Job, accumulator_layout, await_inputs
from radiance_kernels.gemm.plans import Plan

_BLOCK = gl.constexpr(128)
_CHUNK = gl.constexpr(16)  # blocks whose scales a group's threads read at once
_ROWS = 64


@gluon.jit
def _begin(
    job: Job,
    first_row: gl.tensor,
    first_token: gl.tensor,
    COLUMNS: gl.constexpr,
    DEPTH: gl.constexpr,
    SLICES: gl.constexpr,
    BLOCKS: gl.constexpr,
) -> gl.tuple:
    """The table of products is [BLOCKS, COLUMNS]. All loads come before its first store, so that they overlap."""
    CHUNKS: gl.constexpr = BLOCKS // _CHUNK
    HELD: gl.constexpr = gl.BlockedLayout([1, COLUMNS // 8], [4, 8], [WARPS, 1], [1, 0])
    first_blocks = job.first_step * (DEPTH // _BLOCK) + gl.arange(0, _CHUNK, gl.SliceLayout(1, HELD))[:, None]
    token = first_token + gl.arange(0, COLUMNS, gl.SliceLayout(0, HELD))[None, :]
    of_rows, blocks = job.weight_scale + first_row // _BLOCK * job.weight_stride, job.depth // _BLOCK
    by_weights: gl.tuple = ()
    for chunk in gl.static_range(CHUNKS):
        block = first_blocks + chunk * _CHUNK
        by_weights += (gl.load(of_rows + block, (block < blocks) & (first_row < job.rows), 0.0),)
    await_inputs()
    by_tokens: gl.tuple = ()
    for chunk in gl.static_range(CHUNKS):
        block = first_blocks + chunk * _CHUNK
        at = job.token_scale + block * job.block_stride + token * job.token_stride
        by_tokens += (gl.load(at, (block < blocks) & (token < job.tokens), 0.0),)
    table = gl.allocate_shared_memory(
        gl.float32, [CHUNKS, _CHUNK, COLUMNS], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    )
    for chunk in gl.static_range(CHUNKS):
        table.index(chunk).store(by_weights[chunk] * by_tokens[chunk])
    by_block = table._reinterpret(gl.float32, [BLOCKS, COLUMNS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return gl.zeros([WARPS * 16, COLUMNS], gl.float32, accumulator_layout(COLUMNS)), by_block


@gluon.jit
def _step(
    stage: gl.tuple,
    q: gl.shared_memory_descriptor,
    total: gl.tensor,
    table: gl.shared_memory_descriptor,
    step: gl.tensor,
) -> gl.tensor:
    """A stage holds two blocks of K."""
    LAYOUT: gl.constexpr = total.type.layout
    zeros = gl.zeros(total.shape, gl.float32, LAYOUT)
    factors: gl.tuple = ()
    sums: gl.tuple = ()
    for i in gl.static_range(2):
        factors += (table.index(2 * step + i).load(gl.SliceLayout(0, LAYOUT))[None, :],)
    for i in gl.static_range(2):
        a, b = stage[0].slice(i * _BLOCK, _BLOCK, 1), q.slice(i * _BLOCK, _BLOCK, 1).permute([1, 0])
        sums += (hopper.warpgroup_mma(a, b, zeros, use_acc=False, is_async=True),)
    sums = hopper.warpgroup_mma_wait(0, sums)
    return total + sums[0] * factors[0] + sums[1] * factors[1]


@gluon.jit
def _finish(
    job: Job,
    total: gl.tensor,
    table: gl.shared_memory_descriptor,
    first_row: gl.tensor,
    first_token: gl.tensor,
    SLICES: gl.constexpr,
) -> None:
    store(job, total, first_row, first_token)


def decoder(plan: Plan, weight: Tensor, weight_scale: Tensor) -> Decoder:
    if plan.depth != 2 * _BLOCK.value or plan.slices != 1:
        raise ValueError(f"block FP8 needs stages of 256 columns and no slices, not {plan}")
    source = TensorDescriptor.from_tensor(weight, [_ROWS, plan.depth], FP8_LAYOUT)
    steps = triton.cdiv(weight.shape[1], plan.depth * plan.parts)
    blocks = triton.cdiv(2 * steps, _CHUNK.value) * _CHUNK.value
    own_bytes = 1024 + (4 * blocks + 128) * plan.columns
    functions = _begin, _step, _finish
    return Decoder(functions, (source,), weight_scale, _ROWS, 2 * plan.columns + 56, blocks, own_bytes)
