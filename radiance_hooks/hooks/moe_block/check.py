"""The check at load: every variant of the kernels, on a layer's own weights, against the torch twin."""

from typing import Any

import torch

from radiance_hooks.toolkit import checks, numerics
from radiance_kernels import reference
from radiance_kernels.moe import MoeBlock, Routed

_LIMIT = 0.04  # an activation that rounds to the neighbouring FP8 code can cost half of this
_LOGITS_LIMIT = 0.02


def check_block(block: MoeBlock, most_tokens: int) -> None:
    router, routed = block.router, block.routed
    tensors = tuple((part.shape, part.dtype) for part in routed.tensors)
    variant = tensors, getattr(routed, "interleave", None), router.sizes.pairs, router.top_k
    checks.once(
        "the MoE block",
        (variant, router.renormalise, most_tokens, *block.choices.items()),
        lambda: _check(block, most_tokens),
    )


def check_norm(block: MoeBlock, norm: Any) -> None:
    variant = block.router.weight.shape, block.router.sizes.pairs, norm.weight.dtype
    checks.once("the norm before the router", variant, lambda: _check_norm(block, norm))


def _check(block: MoeBlock, most_tokens: int) -> None:
    """Each token picks among the same few experts, from the first to the last, which keeps the twin quick."""
    (count, hidden), like = block.router.weight.shape, block.router.weight
    draw, few = numerics.normal(like.device), numerics.spread(block.routed.shape[0], block.router.top_k + 2)
    # With expert parallelism, shift the choice so that one expert is on another rank.
    if block.router.first is not None:
        few = (few + block.router.first + 1) % count
    for tokens in (first for first in block.token_buckets if first <= most_tokens):
        x, logits = draw(tokens, hidden).to(like.dtype), draw(tokens, block.router.sizes.pitch).to(like.dtype)
        logits[:, few.to(like.device)] += 8
        padding = torch.arange(tokens, device=like.device) == 2
        rows = numerics.sample(tokens, 16)
        actual, inputs = (
            Routed(*(part[rows] for part in block(x, logits, padding))),
            (x[rows], logits[rows], padding[rows]),
        )
        expected = reference.moe_block(
            block.router, block.routed, block.shared, *inputs, quantise=block.quantises(tokens)
        )
        if not torch.equal(actual.ids, expected.ids):
            raise ArithmeticError(f"other experts are chosen for {tokens} tokens")
        if expected.out.to(like.dtype).isfinite().all():  # or the weights themselves are at fault
            numerics.compare(actual.out, expected.out, _LIMIT, usual=numerics.negligible(like.dtype))
        _compare_logits(block, x, block.score(x))


def _check_norm(block: MoeBlock, norm: Any) -> None:
    like = block.router.weight
    draw = numerics.normal(like.device)
    for tokens in 1, 9, 17, 129:
        x, residual = (draw(tokens, like.shape[1]).to(like.dtype) for _ in range(2))
        inputs = x, residual, norm.weight, norm.variance_epsilon
        normed, total, logits = block.norm_and_score(*inputs)
        expected = reference.add_rms_quant(*inputs, plain=True)
        numerics.compare(total, expected[2], 0)
        numerics.compare(normed, expected[0], 0.01)
        _compare_logits(block, normed, logits)


def _compare_logits(block: MoeBlock, x: torch.Tensor, logits: torch.Tensor) -> None:
    expected = x.double() @ block.router.all_rows().double().T
    numerics.compare(
        logits[:, : expected.shape[1]], expected, _LOGITS_LIMIT, usual=numerics.negligible(x.dtype)
    )
