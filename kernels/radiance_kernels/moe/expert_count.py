"""Adds routing decisions to per-expert counters. Nothing is read on the host, so CUDA graphs replay it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from radiance_kernels.common.registry import define_op

BLOCK = 256


def count_experts(
    counts: Tensor, sums: Tensor, tokens: Tensor, ids: Tensor, weights: Tensor, live: Tensor, first: int = 0
) -> None:
    """Add `ids` and `weights`, both [layers, rows, k], to `counts` and `sums`, both [layers, experts].

    Row r is token `first + r` of a batch whose first `live[0]` tokens are real; `tokens` [layers] gains the
    number of such rows. Ids that name no expert are left out, and a weight that is not finite adds nothing.
    """
    _op(counts, sums, tokens, ids, weights, live, first)


def count_experts_reference(
    counts: Tensor, sums: Tensor, tokens: Tensor, ids: Tensor, weights: Tensor, live: Tensor, first: int = 0
) -> None:
    """The torch twin of `count_experts`."""
    _check(counts, sums, tokens, ids, weights, live, first)
    rows = min(max(int(live) - first, 0), ids.shape[1])
    ids, weights = ids[:, :rows].flatten(1).long(), weights[:, :rows].flatten(1).double()
    routed = (ids >= 0) & (ids < counts.shape[1])
    counts.scatter_add_(1, ids * routed, routed.long())
    sums.scatter_add_(1, ids * routed, weights.nan_to_num(0, 0, 0) * routed)
    tokens += rows


_POINTERS = ("counts", "sums", "tokens", "ids", "weights", "live")


# One binary serves every batch size and slice, so that nothing compiles while requests wait.
@triton.jit(do_not_specialize=("rows", "first"), do_not_specialize_on_alignment=_POINTERS)
def _count_experts(
    counts: tl.tensor,
    sums: tl.tensor,
    tokens: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    live: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    K: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    layer = tl.program_id(1).to(tl.int64)
    slots = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = slots < rows * K
    expert = tl.load(ids + layer * rows * K + slots, inside, 0).to(tl.int64)
    weight = tl.load(weights + layer * rows * K + slots, inside, 0.0).to(tl.float32)
    real = tl.minimum(tl.maximum(tl.load(live) - first, 0), rows).to(tl.int64)
    routed = (slots < real * K) & (expert >= 0) & (expert < EXPERTS)
    finite = tl.abs(weight) < float("inf")
    at = layer * EXPERTS + expert
    tl.atomic_add(counts + at, tl.full((BLOCK,), 1, tl.int64), routed, sem="relaxed")
    tl.atomic_add(sums + at, weight.to(tl.float64), routed & finite, sem="relaxed")
    if tl.program_id(0) == 0:
        tl.atomic_add(tokens + layer, real, sem="relaxed")


def _check(
    counts: Tensor, sums: Tensor, tokens: Tensor, ids: Tensor, weights: Tensor, live: Tensor, first: int
) -> None:
    if ids.dim() != 3 or ids.is_floating_point():
        raise ValueError(f"ids must be integers [layers, rows, k], not {ids.dtype} {list(ids.shape)}")
    if weights.shape != ids.shape or not weights.is_floating_point():
        raise ValueError(
            f"weights must be floats {list(ids.shape)}, not {weights.dtype} {list(weights.shape)}"
        )
    table = [ids.shape[0], counts.shape[-1]]
    for name, tensor, dtype, shape in (
        ("counts", counts, torch.int64, table),
        ("sums", sums, torch.float64, table),
        ("tokens", tokens, torch.int64, table[:1]),
        ("live", live, torch.int32, [1]),
    ):
        if (tensor.dtype, list(tensor.shape), tensor.device, tensor.is_contiguous()) != (
            dtype,
            shape,
            ids.device,
            True,
        ):
            raise ValueError(
                f"{name} must be contiguous {dtype} {shape} on {ids.device}, "
                f"not {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
            )


def _run(
    counts: Tensor, sums: Tensor, tokens: Tensor, ids: Tensor, weights: Tensor, live: Tensor, first: int
) -> None:
    _check(counts, sums, tokens, ids, weights, live, first)
    if not ids.numel():
        return
    layers, rows, k = ids.shape
    routes = ids.contiguous(), weights.contiguous()
    with torch.cuda.device(ids.get_device()):  # Triton launches on the current device; -1 does nothing
        _count_experts[triton.cdiv(rows * k, BLOCK), layers](
            counts, sums, tokens, *routes, live, rows, first, k, counts.shape[1], BLOCK
        )


_op = define_op(
    "count_experts(Tensor(a!) counts, Tensor(b!) sums, Tensor(c!) tokens, Tensor ids, Tensor weights, "
    "Tensor live, SymInt first) -> ()",
    _run,
    _check,
)
