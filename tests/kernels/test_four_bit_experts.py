"""4-bit experts for any number of tokens, against float64."""

import pytest
import torch

from radiance_hooks.testing.moe_blocks import FOUR_BIT, random_block
from radiance_kernels import reference
from radiance_kernels.formats import w4a16
from radiance_kernels.moe import ChosenExperts, seating
from radiance_kernels.moe.four_bit import pack_experts

pytestmark = pytest.mark.usefixtures("fresh_buffers_hold_nan")
LIMITS = {
    torch.bfloat16: 0.006,
    torch.float16: 0.001,
}  # the activation, each expert's result and the sum are rounded


def bound(device, kind="int4", count=5, top_k=3, **options):
    return ChosenExperts(random_block(device, kind, count, top_k, **options).routed, top_k)


def step(kernels, tokens, favourites=0):
    """Every token takes the first `favourites` experts."""
    (count, hidden, _), device = kernels.experts.shape, kernels.experts.down.codes.device
    scores = torch.rand(tokens, count, device=device) + (torch.arange(count, device=device) < favourites)
    weights, ids = scores.topk(kernels.top_k)
    return torch.randn(tokens, hidden, device=device).to(kernels.experts.activations), ids, weights


def check(kernels, x, ids, weights):
    actual, expected = kernels(x, ids, weights), reference.chosen_experts(kernels.experts, x, ids, weights)
    assert ((actual - expected).norm(dim=1) <= LIMITS[x.dtype] * expected.norm(dim=1)).all()
    return actual


@pytest.mark.parametrize("dtype", LIMITS, ids=["bf16", "fp16"])
@pytest.mark.parametrize("kind", FOUR_BIT)
def test_each_format_in_small_and_large_groups(device, kind, dtype):
    kernels = bound(device, kind, dtype=dtype)
    for tokens in 2, *kernels.token_buckets[1:]:
        check(kernels, *step(kernels, tokens))


@pytest.mark.parametrize("tokens", [17, 70])
def test_an_expert_with_more_tokens_than_a_group_holds(device, tokens):
    kernels = bound(device, count=7, top_k=2, hidden=192, width=64)
    check(kernels, *step(kernels, tokens, favourites=1))


def test_padding_gets_zeros_and_a_broken_row_stays_by_itself(device):
    kernels = bound(device)
    x, ids, weights = step(kernels, 5)
    clean = kernels(x, ids, weights)
    x[1], x[3, 7], ids[1] = torch.nan, torch.nan, -1
    result = kernels(x, ids, weights)
    assert not result[1].any() and result[3].isnan().all() and torch.equal(result[::2], clean[::2])
    assert kernels(x[:0], ids[:0], weights[:0]).shape == (0, 256)


def test_a_token_may_name_an_expert_twice(device):
    kernels = bound(device, hidden=128, width=64)
    x, ids, weights = step(kernels, 9)
    check(kernels, x, ids // 2, weights)


def test_a_large_step_goes_in_turns(device, monkeypatch):
    monkeypatch.setattr(seating, "_TOGETHER", 16)
    kernels = bound(device, hidden=128, width=64)
    check(kernels, *step(kernels, 35))


@pytest.mark.parametrize("expert", [1, 8, 10])
def test_packing_keeps_each_experts_matrices(expert):
    codes = [
        torch.randint(256, (11, rows, depth // 2), dtype=torch.uint8)
        for rows, depth in ((256, 64), (64, 128))
    ]
    parts = [
        (each, torch.randint(120, 130, (11, len(each[0]), each.shape[2] // 16)).byte()) for each in codes
    ]
    gate, up, down = pack_experts(w4a16.pack_mxfp4, *parts, torch.bfloat16).dense(expert)
    expected = [w4a16.dequantise(w4a16.pack_mxfp4(codes[expert], scales[expert])) for codes, scales in parts]
    assert torch.equal(torch.cat([gate, up]), expected[0]) and torch.equal(down, expected[1])


def test_wrong_arguments_are_named(device):
    kernels = bound(device)
    x, ids, weights = step(kernels, 2)
    with pytest.raises(ValueError, match=r"x must be torch.bfloat16 \[tokens, 256\]"):
        kernels(x.half(), ids, weights)
    with pytest.raises(ValueError, match=r"ids and weights \[tokens, 3\]"):
        kernels(x, ids[:, :2], weights)
    with pytest.raises(ValueError, match="top_k is 6 of 5"):
        ChosenExperts(kernels.experts, 6)
    with pytest.raises(ValueError, match="do not fit the widths 256 and 128"):
        ChosenExperts(kernels.experts._replace(down=bound(device, count=4).experts.down), 3)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", FOUR_BIT)
def test_the_35b_up_to_a_long_prefill(device, kind):
    kernels = bound(device, kind, 256, 8, hidden=2048, width=512)
    for tokens in 33, 256, *kernels.token_buckets, 8200:
        check(kernels, *step(kernels, tokens, favourites=2))
