"""From scored candidates to what a sampler takes: the top tokens, or a full row of logits.

`scores` and `ids` are [M, C] with any strides. A negative id is no candidate. Ids may be held in float32, as
they are after travelling between ranks in one tensor with their scores.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from radiance_kernels.common.registry import define_op

_BLOCK = 8192
_LARGEST = tl.constexpr(2**31 - 1)
_NONE = tl.constexpr(-(2**63))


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
def _flip_negative(bits: tl.tensor) -> tl.tensor:
    """Makes a float's bits sort as the float does, and undoes that."""
    return bits ^ ((bits >> 31) & _LARGEST)


@triton.jit
def _top_candidates(
    scores: tl.tensor,
    ids: tl.tensor,
    strides: tl.tuple,
    out_scores: tl.tensor,
    out_ids: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
    WANTED: tl.constexpr,
) -> None:
    """Packs each score and its id into one integer key. Each turn finds the largest key below the last."""
    last = tl.full((), 2**63 - 1, tl.int64)
    for turn in range(WANTED):
        best = tl.full((BLOCK,), _NONE, tl.int64)
        for start in tl.range(0, COUNT, BLOCK, loop_unroll_factor=2):
            score, token_id = _load(scores, ids, strides, start + tl.arange(0, BLOCK), COUNT)
            bits = _flip_negative(tl.where(score == 0, 0, score.to(tl.int32, bitcast=True)))
            key = (bits.to(tl.int64) << 32) + (_LARGEST - tl.maximum(token_id, 0))
            best = tl.maximum(best, tl.where((token_id >= 0) & (score == score) & (key < last), key, _NONE))
        last = tl.max(best)
        top, at = _flip_negative((last >> 32).to(tl.int32)), tl.program_id(0) * WANTED + turn
        tl.store(out_scores + at, tl.where(last == _NONE, float("-inf"), top.to(tl.float32, bitcast=True)))
        tl.store(out_ids + at, tl.where(last == _NONE, 0, _LARGEST - (last & _LARGEST)))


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


def _top_outputs(scores: Tensor, ids: Tensor, wanted: int) -> tuple[Tensor, Tensor]:
    _check(scores, ids)
    shape = scores.shape[0], wanted
    return scores.new_empty(shape, dtype=torch.float32), scores.new_empty(shape, dtype=torch.int64)


def _top(scores: Tensor, ids: Tensor, wanted: int) -> tuple[Tensor, Tensor]:
    """Each token's best scores in falling order, fp32 [M, wanted], and their ids in int64. Ties go to the lower id.

    NaN never wins. Where the candidates run out, the result is -inf and id 0, which is safe to look up.
    """
    outputs = _top_outputs(scores, ids, wanted)
    tokens, count = scores.shape
    block, strides = min(triton.next_power_of_2(count), _BLOCK), scores.stride() + ids.stride()
    if tokens:
        with torch.cuda.device(scores.get_device()):
            _top_candidates[(tokens,)](
                scores, ids, strides, *outputs, count, block, wanted, num_warps=max(block // 512, 1)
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


top_candidates = define_op(
    "top_candidates(Tensor scores, Tensor ids, int wanted) -> (Tensor, Tensor)", _top, _top_outputs
)
spread_candidates = define_op(
    "spread_candidates(Tensor scores, Tensor ids, int vocabulary, ScalarType dtype) -> Tensor",
    _spread,
    _spread_output,
)


def top_candidates_reference(scores: Tensor, ids: Tensor, wanted: int) -> tuple[Tensor, Tensor]:
    """`top_candidates` in plain torch."""
    _check(scores, ids)
    scores, ids = pad(scores.float(), (0, wanted)), pad(ids.long(), (0, wanted), value=-1)
    is_absent = (ids < 0) | scores.isnan()
    ids, by_id = ids.masked_fill(is_absent, _LARGEST.value).sort(dim=1)
    scores, order = (
        scores.masked_fill(is_absent, -torch.inf).gather(1, by_id).sort(dim=1, descending=True, stable=True)
    )
    return scores[:, :wanted], ids.gather(1, order[:, :wanted]) % _LARGEST.value


def spread_candidates_reference(scores: Tensor, ids: Tensor, vocabulary: int, dtype: torch.dtype) -> Tensor:
    """`spread_candidates` in plain torch."""
    out = _spread_output(scores, ids, vocabulary + 1, dtype)  # what is no candidate lands in the last column
    columns = ids.long().masked_fill((ids < 0) | (ids >= vocabulary), vocabulary)
    return out.scatter_(1, columns, scores.to(dtype))[:, :vocabulary].contiguous()
