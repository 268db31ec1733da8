"""The dense GEMM in plain Triton, for every card and every format. The grouped one shares its loop.

The weights are the first operand of `mma.sync`, so that a few tokens waste little of it. Triton copies the stored
words to shared memory ahead of time, and decodes them in the registers that the instruction reads.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from radiance_kernels.common.launch import WAIT_FIRST, Target, await_inputs, target_of
from radiance_kernels.common.support import interpreting
from radiance_kernels.gemm.fragments import by_fours
from radiance_kernels.gemm.matrix import BLOCK, Matrix, Tiles
from radiance_kernels.gemm.parts import in_parts
from radiance_kernels.gemm.plans import PORTABLE_ROWS, Plan

_BLOCK = tl.constexpr(BLOCK)
_LINES = tl.constexpr(128)  # of 128 bytes, which a program fetches early
_PREFETCH = tl.constexpr("{ .reg .pred p; setp.ne.s32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }")
TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float8_e4m3fn: tl.float8e4nv}


class Source(NamedTuple):
    """A matrix as the kernels take it."""

    parts: tuple[Any, ...]
    row_scale: Tensor | None
    block_scale: Tensor | None
    scale_stride: int
    rows: int
    depth: int
    whole: tl.constexpr  # the depth is a whole number of steps, so no column needs a mask

    @classmethod
    def of(cls, matrix: Matrix, tiles: Tiles, step: int) -> "Source":
        scale = tiles.scale
        by_row, by_block = (None, scale) if scale is not None and scale.dim() == 2 else (scale, None)
        stride, whole = 0 if scale is None else scale.stride(0), tl.constexpr(matrix.depth % step == 0)
        return cls(tiles.parts, by_row, by_block, stride, matrix.rows, matrix.depth, whole)


class Step(NamedTuple):
    """The constants of the loop. The functions are those of `Tiles`.

    Inside a `tl.constexpr`, their source would be missing from the key of Triton's cache.
    """

    decode: Any
    begin: Any
    find_rest: Any
    dtype: tl.constexpr
    depth: tl.constexpr
    stages: tl.constexpr
    in_fours: tl.constexpr

    @classmethod
    def of(cls, tiles: Tiles, dtype: torch.dtype, depth: int, stages: int) -> "Step":
        constants = map(tl.constexpr, (TYPES[dtype], depth, stages, tiles.in_fours))
        return cls(tiles.decode, tiles.begin, tiles.find_rest, *constants)


@triton.jit
def _as(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return values if values.dtype == DTYPE else values.to(tl.float32).to(DTYPE)


@triton.jit
def _add_step(
    total: tl.tensor,
    tokens: tl.tuple,
    source: tl.tuple,
    first_row: tl.tensor,
    held: tl.tuple,
    start: tl.tensor,
    STEP: tl.tuple,
    REST: tl.constexpr,
) -> tl.tensor:
    starts, live = tokens[0], tokens[1]
    # vLLM quantises a float32 activation straight to FP8, so one may lie beyond float16's range.
    SHRINKS: tl.constexpr = starts.dtype.element_ty == tl.float32 and tl.float16 == STEP.dtype
    column = start + tl.arange(0, STEP.depth)[None, :]
    values = tl.load(starts + column, live & (source.whole | (column < source.depth)), 0.0)
    if SHRINKS:
        excess = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True) * 2.0**-15, 1.0)
        values /= excess
    weights = STEP.decode(source, held, start, STEP.depth, STEP.dtype, REST)
    weights, values = _as(weights, STEP.dtype), _as(values, STEP.dtype)
    if STEP.in_fours:
        weights, values = by_fours(weights), by_fours(values)
    if not SHRINKS and source.block_scale is None:
        total = tl.dot(weights, values.T, total)
    else:
        part = tl.dot(weights, values.T)
        if SHRINKS:
            part *= excess.T
        if len(tokens) > 2:
            part *= tl.load(tokens[2] + start // _BLOCK * tokens[3], live, 0.0).T
        if source.block_scale is not None:
            row = tl.minimum(first_row + tl.arange(0, total.shape[0])[:, None], source.rows - 1)
            part *= tl.load(source.block_scale + row // _BLOCK * source.scale_stride + start // _BLOCK)
        total += part
    return total


@triton.jit
def product(
    tokens: tl.tuple,
    source: tl.tuple,
    first_row: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    ROWS: tl.constexpr,
    STEP: tl.tuple,
) -> tl.tensor:
    """[tokens, `ROWS`], over the columns from `begin` to `end`.

    For `Stored` weights, `first_row` may be a column, which moves each row by itself.

    `tokens` has two columns: where each token starts, and whether it exists. With a scale for each block, it goes on
    with the address of each token's first scale, and their stride.
    """
    total = tl.zeros((ROWS, tokens[0].shape[0]), tl.float32)
    held = STEP.begin(source, first_row, ROWS)
    for start in tl.range(begin, end, STEP.depth, num_stages=STEP.stages):
        total = _add_step(total, tokens, source, first_row, held, start, STEP, False)
    if STEP.find_rest is not None:
        at = STEP.find_rest(source, first_row, begin, end, ROWS)
        while at < end:
            total = _add_step(
                total, tokens, source, first_row, held, tl.multiple_of(at, STEP.depth), STEP, True
            )
            at = STEP.find_rest(source, first_row, at + STEP.depth, end, ROWS)
    if source.row_scale is not None:
        row = first_row + tl.arange(0, ROWS)[:, None]
        total *= tl.load(source.row_scale + row * source.scale_stride, row < source.rows, 0.0)
    return total.T


@triton.jit
def _fetch_early(
    early: tl.tuple, source: tl.tuple, first_row: tl.tensor, begin: tl.tensor, ROWS: tl.constexpr
) -> None:
    """Brings the start of the program's weights into L2, while the kernel before this one still runs.

    `early` has the format's `bulk` and `run`, and the bytes of a run in each column.
    """
    RUN: tl.constexpr = early[1]
    line, width = tl.arange(0, _LINES), early[2]
    run, at = first_row // RUN + line % (ROWS // RUN), begin * width + line // (ROWS // RUN) * 128
    wanted = (run * RUN < source.rows) & (at < source.depth * width)
    address = early[0].to(tl.int64) + run * source.depth * width + at
    tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [address, wanted.to(tl.int32)], tl.int32, False, 1)


@triton.jit(do_not_specialize=["token_stride", "block_stride", "tokens"])
def dense_dot(
    out: tl.tensor,
    x: tl.tensor,
    token_scale: tl.tensor,
    token_stride: tl.tensor,
    block_stride: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    source: tl.tuple,
    steps: tl.tensor,
    early: tl.tuple,
    STEP: tl.tuple,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid's last axis has the parts of K, each of `steps`."""
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    first_row, starts, live = tl.program_id(1).to(tl.int64) * ROWS, x + token * source.depth, token < tokens
    begin = tl.program_id(2) * steps * STEP.depth
    end = tl.minimum(begin + steps * STEP.depth, source.depth)
    if early is not None:
        _fetch_early(early, source, first_row, begin, ROWS)
    await_inputs(PDL)
    if source.block_scale is not None:
        scaled = starts, live, token_scale + token * token_stride, block_stride
        total = product(scaled, source, first_row, begin, end, ROWS, STEP)
    else:
        total = product((starts, live), source, first_row, begin, end, ROWS, STEP)
        if token_scale is not None:
            total *= tl.load(token_scale + token * token_stride, live, 0.0)
    row = first_row + tl.arange(0, ROWS)[None, :]
    if bias is not None:
        total += tl.load(bias + row, row < source.rows, 0.0).to(tl.float32)
    out += (tl.program_id(2) * tokens + token) * source.rows + row
    tl.store(out, total.to(out.dtype.element_ty), live & (row < source.rows))


def launch_options(plan: Plan, target: Target) -> dict[str, Any]:
    """Without a limit on the registers, ptxas may spill in order to fit more programs."""
    return {"num_warps": plan.portable_warps, **target.options} | ({"maxnreg": 255} if target.ptx else {})


class Portable:
    def __init__(self, matrix: Matrix, plan: Plan) -> None:
        self._tiles, self._plan, target = matrix.tiles(), plan, target_of(matrix.device)
        self._rows, self._depth = plan.groups * PORTABLE_ROWS, self._tiles.depth(plan.depth)
        self._source = Source.of(matrix, self._tiles, self._depth)
        # The interpreter's time depends on the number of operations, not of elements.
        if interpreting() and matrix.rows >= 128:
            self._rows = min(1024, triton.next_power_of_2(matrix.rows))
        bulk, run, early = self._tiles.bulk, self._tiles.run, None
        if target.pdl and bulk is not None:
            width = bulk.nbytes // (triton.cdiv(matrix.rows, run) * matrix.depth)
            early = bulk, tl.constexpr(run), tl.constexpr(width)
        self._options = {
            "early": early,
            "steps": triton.cdiv(matrix.depth, self._depth * plan.parts),
            "TOKENS": plan.tokens,
            "ROWS": self._rows,
            "PDL": target.pdl and WAIT_FIRST,  # `narrow_gemm_beside` relies on that order
            **launch_options(plan, target),
        }

    def __call__(self, out: Tensor, x: Tensor, scale: Tensor | None, bias: Tensor | None) -> None:
        (tokens, rows), plan = out.shape, self._plan
        strides = (0, 0) if scale is None else scale.stride()
        step = Step.of(self._tiles, self._tiles.dtype or x.dtype, self._depth, plan.stages)

        def launch(target: Tensor, bias: Tensor | None) -> None:
            dense_dot[triton.cdiv(tokens, plan.tokens), triton.cdiv(rows, self._rows), plan.parts](
                target, x, scale, *strides, bias, tokens, self._source, STEP=step, **self._options
            )

        in_parts(launch, plan.parts, out, bias)
