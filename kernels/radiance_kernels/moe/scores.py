"""The router's logits, with the norm before it. The shared expert's comes after those of the routed ones."""

import bisect
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from radiance_kernels.common.arithmetic import round_to, widen
from radiance_kernels.common.launch import await_inputs, prefetch, target_of
from radiance_kernels.moe.weights import Router
from radiance_kernels.producers.add_rms import add_rms_quant

LIMITS = 1, 16, 128, 1024  # the most tokens of each variant but the last
_TILES = (16, 16, 256), (64, 32, 128), (128, 64, 64)  # tokens, rows and depth, for the last three
_SCORED_TOGETHER = 8  # tokens. Beyond these, a program takes several in turn.


@triton.jit
def _rows(
    router: tl.tensor, shared_gate: tl.tensor, row: tl.tensor, R: tl.constexpr, HIDDEN: tl.constexpr
) -> tl.tuple:
    """Pointers to the router's rows for these logits, and a mask of the rows that exist."""
    starts, exists = router + row * HIDDEN, row < R.experts
    if shared_gate is not None:
        # As integers, because Triton 3.6 for AMD cannot choose between pointers into two tensors.
        starts = tl.where(exists, starts.to(tl.int64), shared_gate.to(tl.int64)).to(router.dtype)
        starts, exists = tl.multiple_of(starts, [16, 16]), row <= R.experts
    return starts, exists


@triton.jit(do_not_specialize=["tokens"])
def score(
    logits: tl.tensor,
    normed: tl.tensor,
    new_residual: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    router: tl.tensor,
    shared_gate: tl.tensor,
    tokens: tl.tensor,
    R: tl.constexpr,
    HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`ROWS` logits of some tokens. Every program repeats the norm, if there is one."""
    COUNT: tl.constexpr = (HIDDEN + CHUNK - 1) // CHUNK
    row, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, CHUNK)[None, :]
    starts, exists = _rows(router, shared_gate, row, R, HIDDEN)
    weights: tl.tuple = ()
    gains: tl.tuple = ()
    for i in tl.static_range(COUNT):
        at = columns + i * CHUNK
        weights += (tl.load(starts + at, exists & (at < HIDDEN), 0.0),)
        if norm_weight is not None:
            gains += (tl.load(norm_weight + at, at < HIDDEN, 0.0),)
    await_inputs(PDL)

    for token in range(tl.program_id(1), tokens, tl.num_programs(1)):
        values: tl.tuple = ()
        squares = tl.zeros([1, CHUNK], tl.float32)
        for i in tl.static_range(COUNT):
            at = columns + i * CHUNK
            value = widen(tl.load(x + token * HIDDEN + at, at < HIDDEN, 0.0), PTX)
            if norm_weight is not None:
                value += widen(tl.load(residual + token * HIDDEN + at, at < HIDDEN, 0.0), PTX)
                squares += value * value
            values += (value,)
        if norm_weight is not None:
            inverse = tl.rsqrt(tl.sum(squares) * (1.0 / HIDDEN) + tl.cast(eps, tl.float32))
        products = tl.zeros([ROWS, CHUNK], tl.float32)
        for i in tl.static_range(COUNT):
            value = values[i]
            if norm_weight is not None:
                at = columns + i * CHUNK
                writes = (at < HIDDEN) & (tl.program_id(0) == 0)
                tl.store(new_residual + token * HIDDEN + at, value, writes)
                value = round_to(value * inverse * (1.0 + widen(gains[i], PTX)), x.dtype.element_ty, PTX)
                tl.store(normed + token * HIDDEN + at, value, writes)
            products += widen(weights[i], PTX) * value
        tl.store(logits + token * R.pitch + row, tl.sum(products, 1, keep_dims=True), exists)


@triton.jit(do_not_specialize=["tokens"])
def score_tile(
    logits: tl.tensor,
    x: tl.tensor,
    router: tl.tensor,
    shared_gate: tl.tensor,
    tokens: tl.tensor,
    R: tl.constexpr,
    HIDDEN: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    first_row, token = tl.program_id(0) * ROWS, tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)[:, None]
    row = first_row + tl.arange(0, ROWS)[None, :]
    starts, exists = _rows(router, shared_gate, row, R, HIDDEN)
    if PDL:
        rows = tl.where(tl.program_id(1) == 0, tl.minimum(R.experts - first_row, ROWS), 0)
        prefetch(router + first_row * HIDDEN, rows * HIDDEN * 2)
    await_inputs(PDL)
    total = tl.zeros([TOKENS, ROWS], tl.float32)
    for first in range(0, HIDDEN, STEP):
        at = first + tl.arange(0, STEP)
        values = tl.load(x + token.to(tl.int64) * HIDDEN + at[None, :], token < tokens, 0.0)
        total = tl.dot(values, tl.load(starts + at[:, None], exists, 0.0), total)
    tl.store(logits + token * R.pitch + row, total, (token < tokens) & (row < R.pitch))


def logits_of(router: Router, x: Tensor) -> Tensor:
    (tokens, hidden), sizes, target = x.shape, router.sizes, target_of(x.device)
    if tokens <= LIMITS[1]:
        return _score_few(router, x)
    logits = x.new_empty((tokens, sizes.pitch))
    columns, rows, step = _TILES[bisect.bisect_left(LIMITS[2:], tokens)]
    tile = {
        "TOKENS": columns,
        "ROWS": rows,
        "STEP": math.gcd(hidden, step),
        "num_stages": 4 if target.pdl else 2,
    }
    with torch.cuda.device(x.get_device()):  # Triton launches on the current device; -1 does nothing
        score_tile[triton.cdiv(sizes.experts + 1, rows), triton.cdiv(tokens, columns)](
            logits,
            x,
            router.weight,
            router.shared_gate,
            tokens,
            sizes,
            hidden,
            PDL=target.pdl,
            **tile | target.options,
        )
    return logits


def norm_and_logits(
    router: Router, x: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    if len(x) > LIMITS[1]:
        normed, _, total = add_rms_quant(x, residual, weight, eps, plain=True)
        return normed, total, logits_of(router, normed)
    normed, total = torch.empty_like(x), torch.empty_like(x)
    norm = {"normed": normed, "new_residual": total, "residual": residual, "norm_weight": weight, "eps": eps}
    return normed, total, _score_few(router, x, norm)


def _score_few(router: Router, x: Tensor, norm: dict[str, object] | None = None) -> Tensor:
    (tokens, hidden), sizes, target = x.shape, router.sizes, target_of(x.device)
    logits, rows = x.new_empty((tokens, sizes.pitch)), 2 if tokens == 1 else 8
    chunk = min(triton.next_power_of_2(hidden), max(math.gcd(hidden, 2048), 1024))
    norm = norm or dict.fromkeys(("normed", "new_residual", "residual", "norm_weight", "eps"))
    with torch.cuda.device(x.get_device()):
        score[triton.cdiv(sizes.experts + 1, rows), min(tokens, _SCORED_TOGETHER)](
            logits,
            x=x,
            router=router.weight,
            shared_gate=router.shared_gate,
            tokens=tokens,
            R=sizes,
            HIDDEN=hidden,
            ROWS=rows,
            CHUNK=chunk,
            PTX=target.ptx,
            PDL=target.pdl,
            num_warps=max(1, chunk // 256),
            **norm | target.options,
        )
    return logits
