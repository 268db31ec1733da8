"""Gluon device code that scales a tile of the result and stores it.

With slices, the warps of a group share 16 or 32 rows and each takes a part of K. Every slice of a token is then
a column of its own, and each warp keeps the columns of its slice. That wastes multiplications, which a few
tokens leave idle, and gives a narrow layer enough programs.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from radiance_kernels.gemm.pipeline import WARPS, Job, accumulator_layout, await_inputs


@gluon.jit
def begin_by_row(
    job: Job,
    first_row: gl.tensor,
    first_token: gl.tensor,
    COLUMNS: gl.constexpr,
    DEPTH: gl.constexpr,
    SLICES: gl.constexpr,
    BLOCKS: gl.constexpr,
) -> gl.tuple:
    """For formats with one scale for each row of weights and one for each token."""
    LAYOUT: gl.constexpr = accumulator_layout(COLUMNS)
    line = gl.arange(0, WARPS * 16, gl.SliceLayout(1, LAYOUT))
    row = first_row + line // (16 * SLICES) * 16 + line % 16
    by_row = gl.load(job.weight_scale + row * job.weight_stride, row < job.rows, 0.0)
    await_inputs()
    # With many tokens, the scales are spread over the threads during the loop, so they take few registers.
    SPREAD: gl.constexpr = (
        gl.SliceLayout(0, LAYOUT) if COLUMNS <= 32 else gl.BlockedLayout([1], [32], [WARPS], [0])
    )
    token = first_token + gl.arange(0, COLUMNS, SPREAD) // SLICES
    by_token = gl.load(job.token_scale + token * job.token_stride, token < job.tokens, 0.0)
    return gl.zeros([WARPS * 16, COLUMNS], gl.float32, LAYOUT), (by_row, by_token)


@gluon.jit
def finish_by_row(
    job: Job,
    total: gl.tensor,
    scales: gl.tuple,
    first_row: gl.tensor,
    first_token: gl.tensor,
    SLICES: gl.constexpr,
) -> None:
    COLUMNS: gl.constexpr = total.shape[1]
    LAYOUT: gl.constexpr = accumulator_layout(COLUMNS)
    total = total * scales[0][:, None] * gl.convert_layout(scales[1], gl.SliceLayout(0, LAYOUT))[None, :]
    store(job, sum_slices(total, SLICES), first_row, first_token)


@gluon.jit
def sum_slices(total: gl.tensor, SLICES: gl.constexpr) -> gl.tensor:
    """The accumulator as a [rows, tokens] tile."""
    COLUMNS: gl.constexpr = total.shape[1]
    TOKENS: gl.constexpr = COLUMNS // SLICES
    LAYOUT: gl.constexpr = total.type.layout
    if SLICES > 1:
        line = gl.arange(0, WARPS * 16, gl.SliceLayout(1, LAYOUT))
        column = gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
        total = gl.where((line // 16 % SLICES)[:, None] == (column % SLICES)[None, :], total, 0.0)
        total = gl.sum(gl.sum(total.reshape([WARPS // SLICES, SLICES, 16, TOKENS, SLICES]), 4), 1)
        total = total.reshape([WARPS * 16 // SLICES, TOKENS])
    return total


@gluon.jit
def store(job: Job, total: gl.tensor, first_row: gl.tensor, first_token: gl.tensor) -> None:
    """Add the bias, and write a [rows, tokens] tile."""
    ROWS: gl.constexpr = total.shape[0]
    TOKENS: gl.constexpr = total.shape[1]
    if job.bias is not None:
        at = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, total.type.layout))
        total += gl.load(job.bias + at, at < job.rows, 0.0).to(gl.float32)[:, None]
    result = total.to(job.out.dtype.element_ty)
    # Eight threads hold eight neighbouring rows. That fills a sector with fp32, and half of one with 16 bits.
    if TOKENS >= 16 and result.dtype != gl.float32:
        ALONG_ROWS: gl.constexpr = gl.BlockedLayout([8, 1], [ROWS // 8, 256 // ROWS], [1, WARPS], [0, 1])
        result = gl.convert_layout(result, ALONG_ROWS)
    row = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, result.type.layout))[:, None]
    token = first_token + gl.arange(0, TOKENS, gl.SliceLayout(0, result.type.layout))[None, :]
    out = job.out + gl.program_id(2).to(gl.int64) * job.tokens * job.rows
    gl.store(out + token.to(gl.int64) * job.rows + row, result, (token < job.tokens) & (row < job.rows))
