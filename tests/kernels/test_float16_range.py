"""Where vLLM keeps an intermediate result in float32, ours may pass float16's range too."""

import pytest
import torch

import radiance_kernels
from radiance_hooks.testing.moe_blocks import FOUR_BIT, random_block
from radiance_kernels import reference
from radiance_kernels.moe import ChosenExperts

pytestmark = pytest.mark.usefixtures("fresh_buffers_hold_nan")
LARGEST = torch.finfo(torch.float16).max


def assert_near(actual, expected, limit):
    assert ((actual.double() - expected).norm(dim=1) <= limit * expected.norm(dim=1)).all()


def check_loud_experts(device, kind, token_counts=None, **sizes):
    """Each expert's result is far beyond float16, and the router's weights are small."""
    block = random_block(device, kind, dtype=torch.float16, renormalise=False, **sizes)
    experts, top_k = block.routed, block.router.top_k
    (count, hidden, _), down = experts.shape, experts.down
    scales = down.scales if down.row_scale is None else down.row_scale
    chosen = ChosenExperts(experts, top_k)
    for tokens in token_counts or chosen.token_buckets:
        x = (8 * torch.randn(tokens, hidden, device=device)).half()
        weights, ids = (torch.rand(tokens, count, device=device) / 256).topk(top_k)
        alone = reference.chosen_experts(experts, x, ids[:, :1], torch.ones_like(weights))
        scales.mul_(float(8 * LARGEST / alone.abs().max()))
        assert_near(chosen(x, ids, weights), reference.chosen_experts(experts, x, ids, weights), 0.001)


@pytest.mark.parametrize("kind", FOUR_BIT)
def test_a_four_bit_expert_is_weighted_before_it_is_rounded(device, kind):
    check_loud_experts(device, kind, count=4, top_k=2, hidden=128)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", FOUR_BIT)
def test_loud_experts_of_the_35b_in_each_tiling(device, kind):
    check_loud_experts(device, kind, (1, 256, 1024, 8200), count=256, top_k=8, hidden=2048, width=512)


@pytest.mark.parametrize("tokens", [1, 5, 19])
@pytest.mark.parametrize("weights", ["block", "row"])
def test_the_activation_inside_an_fp8_expert(device, weights, tokens):
    block = random_block(device, weights, count=4, top_k=2, dtype=torch.float16)
    for experts in block.routed, block.shared:
        experts.gate_up_scale.mul_(512)
        experts.down_scale.div_(4096)
    x = torch.randn(tokens, 256, device=device).half()
    logits, quantises = block.score(x), block.quantises(tokens)
    expected = reference.moe_block(block.router, block.routed, block.shared, x, logits, quantise=quantises)
    assert_near(block(x, logits).out, expected.out, 0.03 if quantises else 0.006)


@pytest.mark.parametrize("group_size", [None, 128])
@pytest.mark.parametrize("name", ["silu_mul_quant", "gdn_norm_quant", "add_rms_quant"])
def test_a_producer_quantises_what_float16_cannot_hold(device, name, group_size):
    torch.manual_seed(0)
    x = torch.randn(3, 256, device=device).half()
    loud = torch.full_like(x, 50_000)
    normed = torch.nn.functional.rms_norm(x.double(), [256], eps=1e-6)
    arguments, exact = {
        "silu_mul_quant": ([torch.cat([loud, x], 1)], loud.double() * x),
        "gdn_norm_quant": ([x, loud, torch.ones_like(x[0]), 1e-6], loud * normed),
        "add_rms_quant": ([x, None, loud[0], 1e-6], (1 + loud.double()) * normed),
    }[name]
    assert (exact.abs().amax(1) > LARGEST).all()
    for module in radiance_kernels, reference:
        q, scale, *_ = getattr(module, name)(*arguments, group_size=group_size)
        values = q.double() * scale.repeat_interleave(group_size or 256, 1)
        torch.testing.assert_close(
            values, exact, rtol=0.064, atol=float(scale.max()) / 512
        )  # half an FP8 step
