"""The exact pass: the best few rows of each slice of the coarse scores get their true logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from radiance_kernels.common.checks import check_activation
from radiance_kernels.common.registry import define_op

PICKS = 4  # from each slice
WIDEST_SLICE = 8192  # a slice is held in registers


@triton.jit
def _rescore(
    x: tl.tensor,
    coarse: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    ids: tl.tensor,
    scales: tl.tensor | None,
    out_scores: tl.tensor,
    out_ids: tl.tensor,
    x_stride: tl.tensor,
    table_stride: tl.tensor,
    WIDTH: tl.constexpr,
    SLICE: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    PICKS: tl.constexpr,
) -> None:
    part, token = tl.program_id(0), tl.program_id(1).to(tl.int64)
    job = token * tl.num_programs(0) + part
    at, pick = tl.arange(0, BLOCK), tl.arange(0, PICKS)
    score = tl.load(coarse + job * SLICE + at, at < SLICE, float("nan")).to(tl.float32)
    # The sort key has the score in its high 16 bits and the position in the low ones. NaN sorts last.
    bits = score.to(tl.int32, bitcast=True) >> 16
    key = tl.where(score == score, bits ^ ((bits >> 15) & 0x7FFF), -0x8000) * 0x10000 + (0xFFFF - at)
    chosen = tl.zeros((PICKS,), tl.int32)
    for turn in tl.static_range(PICKS):
        best = tl.max(key)
        chosen = tl.where(pick == turn, part * SLICE + 0xFFFF - (best & 0xFFFF), chosen)
        key = tl.where(key == best, -0x80000000, key)
    row = tl.load(rows + chosen)
    table += tl.maximum(row, 0).to(tl.int64)[:, None] * table_stride
    products = tl.zeros((PICKS, CHUNK), tl.float32)
    for start in tl.static_range(0, WIDTH, CHUNK):
        column = start + tl.arange(0, CHUNK)[None, :]
        weight = tl.load(table + column, column < WIDTH, 0.0).to(tl.float32)
        products += weight * tl.load(x + token * x_stride + column, column < WIDTH, 0.0).to(tl.float32)
    exact = tl.sum(products, 1)
    if scales is not None:
        exact *= tl.load(scales + tl.maximum(row, 0))
    exact = tl.where(row >= 0, exact, float("-inf"))
    tl.store(out_scores + job * PICKS + pick, exact.to(out_scores.dtype.element_ty))
    tl.store(out_ids + job * PICKS + pick, tl.load(ids + chosen))


def _outputs(
    x: Tensor, coarse: Tensor, table: Tensor, rows: Tensor, ids: Tensor, scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    tokens, width = check_activation("x", x)
    if scales is None and (check_activation("table", table)[1] != width or table.dtype != x.dtype):
        raise ValueError(f"table must be {x.dtype} [N, {width}], not {table.dtype} {list(table.shape)}")
    if rows.dim() != 2 or not PICKS <= rows.shape[1] <= WIDEST_SLICE:
        raise ValueError(f"rows must be [slices, {PICKS} to {WIDEST_SLICE}], not {list(rows.shape)}")
    scaled = (
        []
        if scales is None
        else [
            ("table", table, torch.int8, (len(table), width)),
            ("scales", scales, torch.float32, (len(table),)),
        ]
    )
    for name, tensor, dtype, shape in (
        *scaled,
        ("rows", rows, torch.int32, rows.shape),
        ("ids", ids, torch.int32, rows.shape),
        ("coarse", coarse, torch.bfloat16, (tokens, rows.numel())),
    ):
        if tensor.dtype != dtype or tensor.shape != shape or not tensor.is_contiguous():
            raise ValueError(
                f"{name} must be contiguous {dtype} {list(shape)}, not {tensor.dtype} {list(tensor.shape)}"
            )
    return x.new_empty(tokens, rows.shape[0] * PICKS), ids.new_empty(tokens, rows.shape[0] * PICKS)


def _run(
    x: Tensor, coarse: Tensor, table: Tensor, rows: Tensor, ids: Tensor, scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The logits and ids, each [M, 4 S], of the four best places in each of the S slices of `coarse`.

    `rows` and `ids` [S, L] give each place's row of `table` and its token. A negative row scores -inf.
    With `scales` [N], the table is int8, and each row counts times its scale.
    """
    outputs = _outputs(x, coarse, table, rows, ids, scales)
    if outputs[0].numel():
        (tokens, width), (slices, length) = x.shape, rows.shape
        block, chunk = triton.next_power_of_2(length), min(triton.next_power_of_2(width), 1024)
        with torch.cuda.device(x.get_device()):
            _rescore[slices, tokens](
                *(x, coarse, table, rows, ids, scales, *outputs, x.stride(0), table.stride(0)),
                *(width, length, block, chunk, PICKS),
                num_warps=8,
            )
    return outputs


rescore = define_op(
    "rescore(Tensor x, Tensor coarse, Tensor table, Tensor rows, Tensor ids, Tensor? scales=None) -> (Tensor, Tensor)",
    _run,
    _outputs,
)


def rescore_reference(
    x: Tensor, coarse: Tensor, table: Tensor, rows: Tensor, ids: Tensor, scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`rescore` in plain torch."""
    _outputs(x, coarse, table, rows, ids, scales)
    ranked = coarse.float().nan_to_num(-torch.inf).view(len(x), *rows.shape)
    best = ranked.argsort(dim=2, descending=True, stable=True)[:, :, :PICKS]
    chosen = (best + rows.shape[1] * torch.arange(len(rows), device=x.device)[:, None]).flatten(1)
    row = rows.flatten()[chosen]
    exact = (table[row.clamp(min=0)].float() @ x.float()[:, :, None]).squeeze(2)
    exact = exact if scales is None else exact * scales[row.clamp(min=0)]
    return exact.masked_fill(row < 0, -torch.inf).to(x.dtype), ids.flatten()[chosen]
