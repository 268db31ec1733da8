"""From scored candidates to what a sampler takes: the top token, or a full row of logits.

`scores` and `ids` are [M, C] with any strides. A negative id is no candidate. Ids may be held in float32, as
they are after travelling between ranks in one tensor with their scores.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from radiance_kernels.common.registry import define_op

_BLOCK = 8192
_NONE = tl.constexpr(2**31 - 1)


@triton.jit
def _load(
    scores: tl.tensor, ids: tl.tensor, strides: tl.tuple, at: tl.tensor, COUNT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    token = tl.program_id(0).to(tl.int64)
    score = tl.load(scores + token * strides[0] + at * strides[1], at < COUNT, 0.0)
    return score.to(tl.float32), tl.load(ids + token * strides[2] + at * strides[3], at < COUNT, -1).to(
        tl.int32
    )


@triton.jit
def _top_candidate(
    scores: tl.tensor,
    ids: tl.tensor,
    strides: tl.tuple,
    out_score: tl.tensor,
    out_id: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    best, best_id = tl.full((BLOCK,), float("-inf"), tl.float32), tl.full((BLOCK,), _NONE, tl.int32)
    for start in tl.range(0, COUNT, BLOCK, loop_unroll_factor=2):
        score, token_id = _load(scores, ids, strides, start + tl.arange(0, BLOCK), COUNT)
        wins = (token_id >= 0) & ((score > best) | ((score == best) & (token_id < best_id)))
        best, best_id = tl.where(wins, score, best), tl.where(wins, token_id, best_id)
    top = tl.max(best)
    winner = tl.min(tl.where(best == top, best_id, _NONE))
    tl.store(out_score + tl.program_id(0), top)
    tl.store(out_id + tl.program_id(0), tl.where(winner == _NONE, 0, winner).to(tl.int64))


@triton.jit
def _spread_candidates(
    scores: tl.tensor,
    ids: tl.tensor,
    strides: tl.tuple,
    out: tl.tensor,
    VOCABULARY: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    score, token_id = _load(scores, ids, strides, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), COUNT)
    out += tl.program_id(0).to(tl.int64) * VOCABULARY + token_id
    tl.store(out, score.to(out.dtype.element_ty), (token_id >= 0) & (token_id < VOCABULARY))


def _check(scores: Tensor, ids: Tensor) -> None:
    if not scores.is_floating_point() or ids.dtype not in (torch.int32, torch.int64, torch.float32):
        raise TypeError(
            f"scores must be floats and ids int32, int64 or float32, not {scores.dtype} and {ids.dtype}"
        )
    if scores.dim() != 2 or ids.shape != scores.shape or not scores.shape[1]:
        raise ValueError(
            f"scores and ids must both be [tokens, candidates], not {list(scores.shape)} and {list(ids.shape)}"
        )


def _top_outputs(scores: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    _check(scores, ids)
    tokens = scores.shape[0]
    return scores.new_empty(tokens, dtype=torch.float32), scores.new_empty(tokens, dtype=torch.int64)


def _top(scores: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's best score, fp32 [M], and its id, int64 [M]. A tie goes to the lowest id, as in an argmax.

    NaN never wins. Without any candidate the result is -inf and id 0, which is safe to look up.
    """
    outputs = _top_outputs(scores, ids)
    tokens, count = scores.shape
    block = min(triton.next_power_of_2(count), _BLOCK)
    if tokens:
        with torch.cuda.device(scores.get_device()):
            _top_candidate[(tokens,)](
                *(scores, ids, scores.stride() + ids.stride(), *outputs, count, block),
                num_warps=max(block // 512, 1),
            )
    return outputs


def _spread_output(scores: Tensor, ids: Tensor, vocabulary: int, dtype: torch.dtype) -> Tensor:
    _check(scores, ids)
    return scores.new_full((scores.shape[0], vocabulary), -torch.inf, dtype=dtype)


def _spread(scores: Tensor, ids: Tensor, vocabulary: int, dtype: torch.dtype) -> Tensor:
    """Logits [M, vocabulary] that hold the candidates' scores, and -inf elsewhere. No id may occur twice."""
    out = _spread_output(scores, ids, vocabulary, dtype)
    tokens, count = scores.shape
    if tokens:
        with torch.cuda.device(scores.get_device()):
            _spread_candidates[tokens, triton.cdiv(count, 512)](
                scores, ids, scores.stride() + ids.stride(), out, vocabulary, count, 512
            )
    return out


top_candidate = define_op("top_candidate(Tensor scores, Tensor ids) -> (Tensor, Tensor)", _top, _top_outputs)
spread_candidates = define_op(
    "spread_candidates(Tensor scores, Tensor ids, int vocabulary, ScalarType dtype) -> Tensor",
    _spread,
    _spread_output,
)


def top_candidate_reference(scores: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """`top_candidate` in plain torch."""
    _check(scores, ids)
    counts = (ids >= 0) & ~scores.isnan()
    top = scores.float().masked_fill(~counts, -torch.inf).amax(1)
    winner = ids.long().masked_fill(~counts | (scores != top[:, None]), _NONE.value).amin(1)
    return top, winner.masked_fill(winner == _NONE.value, 0)


def spread_candidates_reference(scores: Tensor, ids: Tensor, vocabulary: int, dtype: torch.dtype) -> Tensor:
    """`spread_candidates` in plain torch."""
    out = _spread_output(scores, ids, vocabulary + 1, dtype)  # what is no candidate lands in the last column
    columns = ids.long().masked_fill((ids < 0) | (ids >= vocabulary), vocabulary)
    return out.scatter_(1, columns, scores.to(dtype))[:, :vocabulary].contiguous()
