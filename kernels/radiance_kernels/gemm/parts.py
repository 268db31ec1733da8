"""Splits K among programs, where a matrix has too few rows to fill the card."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from radiance_kernels.common.launch import await_inputs, target_of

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


def in_parts(
    launch: Callable[[Tensor, Tensor | None], None], parts: int, out: Tensor, bias: Tensor | None
) -> None:
    """With one part, `launch` gets `out` and the bias. With several, it fills a float32 tensor that is summed."""
    if parts == 1:
        launch(out, bias)
        return
    (tokens, rows), target = out.shape, target_of(out.device)
    results = out.new_empty((parts, tokens, rows), dtype=torch.float32)
    launch(results, None)
    _sum_parts[tokens, triton.cdiv(rows, _SUM_BLOCK)](
        out, results, bias, tokens, rows, parts, _SUM_BLOCK, target.pdl, **target.options
    )
