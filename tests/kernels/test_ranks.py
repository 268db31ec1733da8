"""The kernels that work on one rank's experts, or on its part of the vocabulary."""

import itertools

import pytest
import torch
from sampling_cases import RANDOM, Case

from radiance_hooks.testing.moe_blocks import random_block
from radiance_kernels import reference, sampling
from radiance_kernels.moe import ChosenExperts, Experts, MoeBlock

pytestmark = pytest.mark.usefixtures("fresh_buffers_hold_nan")
EDGES = 0, 2112, 4224, 5000


def held_by(block, first, end):
    return Experts(*(part[first:end].clone() for part in block.routed[:4]))


@pytest.mark.parametrize("tokens", [1, 5, 19])
def test_the_ranks_parts_add_up_to_the_whole_block(device, tokens):
    whole = random_block(device, "block", 8, 3, 256, 128)
    router = whole.router._replace(shared_gate=None)
    x, padding = torch.randn(tokens, 256, device=device).bfloat16(), torch.arange(tokens, device=device) == 3
    expected, total = reference.moe_block(router, whole.routed, None, x, None, padding), 0
    for first, end in (0, 3), (3, 4), (4, 8):
        block = MoeBlock(router._replace(first=first), held_by(whole, first, end))
        part = block(x, None, padding)
        assert torch.equal(part.ids, expected.ids)
        assert not part.out[((part.ids < first) | (part.ids >= end)).all(1)].any()
        total += part.out.double()
    assert (total - expected.out).norm() < (0.06 if whole.has_pipeline else 0.01) * expected.out.norm()
    with pytest.raises(ValueError, match="4 experts from 5 on are not among 8"):
        MoeBlock(router._replace(first=5), held_by(whole, 4, 8))


@pytest.mark.parametrize("group_size", [None, 128])
def test_tokens_that_arrive_in_fp8(device, group_size):
    routed = held_by(random_block(device, "block", 8, 3, 256, 128), 4, 8)
    x = (
        torch.randn(7, 256, device=device) * torch.randn(7, 2, device=device).exp().repeat_interleave(128, 1)
    ).bfloat16()
    q, scale = reference.gate_mul_quant(x, None, group_size=group_size)
    weights, ids = torch.randn(7, 8, device=device).softmax(1).topk(3)
    kernels = ChosenExperts(routed, 3, 4, torch.bfloat16)
    arrived = (q.float().unflatten(1, (scale.shape[1], -1)) * scale[:, :, None]).flatten(1)
    expected = reference.chosen_experts(routed, arrived, ids - 4, weights)
    assert (kernels(q, ids, weights, scale) - expected).norm() < (
        0.06 if device == "cuda" else 0.01
    ) * expected.norm()


def on_shards(run, logits):
    """Every rank runs twice: to nominate, and then with the nominations of all."""
    found, results = [], []
    for gather in lambda own: found.append(own) or own, lambda own: torch.cat(found):
        results = [
            run(
                logits[:, first:end].contiguous(), sampling.Shard(sampling.Ids(first, end, EDGES[-1]), gather)
            )
            for first, end in itertools.pairwise(EDGES)
        ]
    assert results[0] == results[1] == results[2]
    return results[0]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"temperature": 0.9},
        {"top_k": 20, "top_p": 0.9, "presence": 1.5, "repetition": 1.2, "min_p": 0.02, "bias": [(4999, 6.0)]},
        {"top_k": 64},
    ],
)
def test_shards_give_the_tokens_of_the_whole_vocabulary(device, settings):
    torch.manual_seed(0)
    logits = (2 * torch.randn(9, EDGES[-1], device=device)).round().bfloat16()  # with many ties
    logits[0, : EDGES[1]] = -torch.inf
    best = logits.argmax(1).tolist()
    logits[3, best[3]] = logits[0, best[0]] = 12
    case = Case(device, EDGES[-1], generated=best[4:], prompt=[best[1]], **settings)
    assert on_shards(lambda part, shard: case.sample(part, RANDOM, shard=shard), logits) == case.sample(
        logits, RANDOM
    )
    drafts = [best[:2], best[3:5], [7, 8]]
    expected = case.verify(logits, drafts, RANDOM)
    assert on_shards(lambda part, shard: case.verify(part, drafts, RANDOM, shard=shard), logits) == expected
    assert len(set(map(len, expected))) > 1
