"""Compares the head's kernels with their torch twins, at the sizes that will be served, before the head is used.

Nothing here talks to other ranks, so one rank can fail without leaving the others waiting.
"""

import functools

import torch
from torch import Tensor

import radiance_kernels as kernels
from radiance_hooks import KernelError
from radiance_hooks.hooks.draft_head.head import DraftHead, batch_sizes, gathered
from radiance_kernels import reference
from radiance_kernels.draft.coarse_copy import LEADING, CoarseCopy
from radiance_kernels.draft.coarse_pass import TILES

_TOLERANCE = 0.02  # of one token's results; rounding to bf16 and int8 accounts for less than half of it
_TOKENS = 3  # for the kernels that are the same at every batch size


@torch.no_grad()
def check_kernels(head: DraftHead, most_tokens: int, logits_dtype: torch.dtype, top: int = 1) -> None:
    """Raises `KernelError` for a wrong result. What a kernel raises is passed on."""
    table = head.table
    generator = torch.Generator(table.device).manual_seed(0)
    random = functools.partial(torch.randn, generator=generator, device=table.device, dtype=head.latest.dtype)
    hidden = random(_TOKENS, table.shape[1])
    if head.coarse is None:
        scores, ids = head.candidates(hidden)
    else:
        for tokens in batch_sizes(most_tokens):
            _check_coarse_scores(head.coarse, head.leading, random(tokens, table.shape[1]))
        scores, ids = _checked_rescore(head, hidden, random(_TOKENS, head.rows.numel()))
    best = _checked_top(scores, ids, top)
    if (ranks := head.shard.ranks) > 1:  # what the ranks exchange has other types, and so other binaries
        all_gather = functools.partial(torch.tile, dims=(1, ranks))
        _checked_top(*gathered(*best, all_gather), top)
        scores, ids = gathered(scores, ids, all_gather)
    arguments = scores, ids, head.vocabulary, logits_dtype
    _compare(
        "spread_candidates", kernels.spread_candidates(*arguments), reference.spread_candidates(*arguments)
    )


def _check_coarse_scores(copy: CoarseCopy, leading: Tensor | None, x: Tensor) -> None:
    """The kernel runs on all rows. The twin would need gigabytes for that, so it gets three tiles of them."""
    x[:, :LEADING] *= LEADING**-0.5  # the leading columns and the codes then weigh the same in a score
    scores = kernels.coarse_scores(x, copy.codes, copy.scales, copy.bits, leading)
    count, tile = len(copy.scales), max(tile.rows for tile in TILES)
    for start in {0, count // 2 // tile * tile, max(count - tile, 0)}:
        part = slice(start, start + tile)
        codes, kept = copy.codes[:, part].contiguous(), None if leading is None else leading[part]
        expected = reference.coarse_scores(x, codes, copy.scales[part], copy.bits, kept)
        _compare("coarse_scores", scores[:, part], expected, _TOLERANCE)


def _checked_rescore(head: DraftHead, hidden: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    coarse = noise.bfloat16().masked_fill(head.rows.flatten() < 0, torch.nan)
    arguments = hidden, coarse, head.table, head.rows, head.ids, head.row_scales
    (scores, ids), expected = kernels.rescore(*arguments), reference.rescore(*arguments)
    _compare("rescore", ids, expected[1])
    _compare("rescore", scores, expected[0], _TOLERANCE)
    return scores, ids


def _checked_top(scores: Tensor, ids: Tensor, top: int) -> tuple[Tensor, Tensor]:
    best = kernels.top_candidates(scores, ids, top)
    for pair in zip(best, reference.top_candidates(scores, ids, top), strict=True):
        _compare("top_candidates", *pair)
    return best


def _compare(kernel: str, result: Tensor, expected: Tensor, tolerance: float = 0) -> None:
    """Each token's row is judged by itself. NaN and infinities must be where the twin has them."""
    result, expected = result.double(), expected.double()
    is_same = (result == expected) | (result.isnan() & expected.isnan())
    errors = (result - expected).masked_fill(is_same, 0).norm(dim=1)
    is_right = errors <= tolerance * expected.nan_to_num(0, 0, 0).norm(dim=1)
    if wrong := int((~is_right).sum()):
        raise KernelError(f"{kernel} disagrees with its torch twin for {wrong} of {len(result)} tokens")
