"""The MoE block against float64: in the interpreter, or on Hopper's kernels where there is such a card."""

import pytest
import torch

from radiance_hooks.testing.moe_blocks import random_block
from radiance_kernels import add_rms_quant, reference
from radiance_kernels.moe import MoeBlock
from radiance_kernels.producers.quantise import GROUP_SIZE, quantise_reference

pytestmark = pytest.mark.usefixtures("fresh_buffers_hold_nan")


def tokens_for(block, count):
    weight = block.router.weight
    return torch.randn(count, weight.shape[1], device=weight.device).to(weight.dtype)


def logits_for(block, rows):
    """Dictates the routing. Each row holds a token's logits for the routed experts."""
    logits = torch.zeros(len(rows), block.router.sizes.pitch)
    logits[:, : len(rows[0])] = torch.as_tensor(rows)
    return logits.to(block.router.weight)


def check(block, x, logits=None, padding=None, rows=slice(None)):
    actual = block(x, logits, padding)
    expected = reference.moe_block(
        block.router, block.routed, block.shared, x, logits, padding, quantise=block.quantises(len(x))
    )
    assert torch.equal(actual.ids, expected.ids)
    # A logit that is rounded the other way moves a weight by up to 1.6%.
    torch.testing.assert_close(
        actual.weights, expected.weights, rtol=0.02 if logits is None else 1e-5, atol=1e-7
    )
    limit = 0.03 if block.quantises(len(x)) else 0.006  # an activation may round to the neighbouring FP8 code
    missed = actual.out.double() - expected.out
    error, size = missed.norm(dim=1), expected.out.norm(dim=1)
    if block.quantises(len(x)):
        for row in (error > limit * size).nonzero().flatten().tolist():
            scores = (block.score(x) if logits is None else logits)[row]
            moves = moves_of_ties(block, x[row], scores, expected.ids[row], expected.weights[row])
            error[row] = (missed[row] - moves).norm(dim=1).min()
    assert (error <= limit * size)[rows].all(), (error / size)[rows].max()
    return actual


def moves_of_ties(block, token, logits, ids, weights):
    """What a token's result gains if one activation that lies midway between two FP8 codes takes the other code.

    Either code is right, because the tensor cores keep few bits of a sum. In a narrow expert one code can weigh 3%.
    """

    def scaled(values):
        codes, scales = quantise_reference(values[None], GROUP_SIZE)
        return codes[0].double(), scales[0].repeat_interleave(GROUP_SIZE)

    moves, token = [torch.zeros_like(token[None]).double()], torch.mul(*scaled(token))
    chosen = list(zip(map(block.routed.dense, ids.tolist()), weights, strict=True))
    if block.shared is not None:
        chosen.append((block.shared.dense(0), logits[len(block.router.weight)].double().sigmoid()))
    for (gate, up, down), weight in chosen:
        values = torch.nn.functional.silu(gate @ token) * (up @ token)
        codes, scales = scaled(values)
        for nudge in 1 - 2**-10, 1 + 2**-10:
            step = (values / scales * nudge).to(torch.float8_e4m3fn).double() - codes
            moves.append((weight * step * scales * down).T[step != 0])
    return torch.cat(moves)


@pytest.mark.parametrize("tokens", [1, 5, 19])
@pytest.mark.parametrize(
    "options",
    [
        {"weights": "block"},
        {"weights": "block", "interleave": 256, "width": 256},
        {"weights": "row", "shared": False, "renormalise": False},
        {"weights": "16-bit", "interleave": 32, "width": 64},
        {"weights": "row", "hidden": 176, "width": 48, "count": 5, "top_k": 5, "dtype": torch.float16},
        {"weights": "int4", "hidden": 320, "width": 192, "dtype": torch.float16},
        {"weights": "nvfp4"},
    ],
    ids=["block", "up-first", "row", "interleaved", "odd", "int4", "nvfp4"],
)
def test_each_format(device, options, tokens):
    block = random_block(device, **options)
    check(block, tokens_for(block, tokens))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("weights", "count", "top_k", "hidden", "width", "options"),
    [
        pytest.param("block", 256, 8, 2048, 512, {}, id="35b"),
        pytest.param("row", 256, 8, 2048, 512, {}, id="35b-per-channel"),
        pytest.param("16-bit", 256, 8, 2048, 512, {"interleave": 32}, id="35b-bf16"),
        pytest.param("16-bit", 32, 8, 2048, 256, {"dtype": torch.float16}, id="fp16-shard"),
        pytest.param("block", 64, 8, 3072, 1024, {}, id="122b"),
        pytest.param("block", 64, 10, 4096, 1024, {"interleave": 1024}, id="397b-up-first"),
        pytest.param("block", 512, 10, 4096, 128, {}, id="397b-shard"),
        pytest.param("block", 128, 8, 2048, 768, {"shared": False}, id="qwen3-30b"),
        pytest.param("int4", 256, 8, 2048, 512, {}, id="35b-int4"),
        pytest.param("int4-zeros", 64, 8, 2048, 384, {"dtype": torch.float16}, id="int4-shard"),
        pytest.param("nvfp4", 64, 8, 3072, 1024, {}, id="122b-nvfp4"),
        pytest.param("mxfp4", 64, 8, 2048, 512, {}, id="mxfp4"),
    ],
)
def test_published_sizes(device, weights, count, top_k, hidden, width, options):
    block = random_block(device, weights, count, top_k, hidden, width, **options)
    for tokens in sorted({max(1, first - step) for first in block.token_buckets for step in (0, 1)}):
        x = tokens_for(block, tokens)
        check(block, x, logits_for(block, torch.randn(tokens, count + 1)))


@pytest.mark.gpu
@pytest.mark.parametrize("weights", ["block", "row", "16-bit", "int4"])
def test_groups_on_both_sides_of_every_tile(device, weights):
    """Expert `e` gets `counts[e]` tokens, the last one all that remain, two others all, and the rest none."""
    block, counts = (
        random_block(device, weights, 205, 3, width=512),
        [1, 63, 64, 65, 127, 128, 129, 0, 191, 192, 193, 257],
    )
    for tokens in sum(counts), 2500, 8192, 8193:
        ids = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
        ids = torch.cat([ids, torch.full([tokens - len(ids)], 204)])[torch.randperm(tokens)]
        logits = logits_for(block, torch.nn.functional.one_hot(ids, 205) / 4)
        logits[:, 100:102] = 0.125
        x = tokens_for(block, tokens)
        pieces = zip(*(part.tensor_split(32) for part in (x, logits)), strict=True)
        result = check(block, x, logits, rows=slice(0, None, tokens // 64))
        assert torch.equal(result.ids.cpu()[:, 0], ids.int())
        assert torch.equal(result.out, torch.cat([block(*piece).out for piece in pieces]))


@pytest.mark.parametrize("tokens", [4, 20, 300])
def test_all_tokens_on_the_same_experts(device, tokens):
    block = random_block(device)
    ids = check(
        block, tokens_for(block, tokens), logits_for(block, [[0, 3, 0, 0, 1] + [0] * 6 + [2]] * tokens)
    ).ids
    assert ids.tolist() == [[1, 11, 4]] * tokens


def test_all_tokens_on_different_experts(device):
    block = random_block(device)
    ids = check(block, tokens_for(block, 4), logits_for(block, torch.eye(4).repeat_interleave(3, 1))).ids
    assert ids.flatten().tolist() == list(range(12))


@pytest.mark.parametrize(
    ("logits", "expected"),
    [
        pytest.param([0.0, -0.0] * 6, [0, 1, 2], id="zeros"),
        pytest.param([-2.0] * 5 + [-1.0] * 7, [5, 6, 7], id="negative"),
        pytest.param([-300, -200, -150] + [-120] * 8 + [5], [11, 0, 1], id="probabilities of zero"),
    ],
)
@pytest.mark.parametrize("tokens", [1, 2])
def test_a_tie_goes_to_the_lower_number(device, logits, expected, tokens):
    block = random_block(device)
    assert (
        check(block, tokens_for(block, tokens), logits_for(block, [logits] * tokens)).ids.tolist()
        == [expected] * tokens
    )


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 64])
def test_the_choice_is_that_of_vllms_kernel(device, tokens):
    from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk

    block = random_block(device, count=256, top_k=8)
    x = tokens_for(block, tokens)
    for spread in [0, 0.01, 1, 5, 300, torch.nan] * 10:
        logits = logits_for(block, (4 * torch.randn(tokens, 256)).round() * spread / 4)  # many ties
        weights, ids, _ = fused_topk(x, logits[:, :256].contiguous(), 8, True)
        ours = block(x, logits)
        assert torch.equal(ours.ids, ids), spread
        torch.testing.assert_close(ours.weights, weights.nan_to_num(0))


@pytest.mark.parametrize(
    "padding",
    [[True], [False, False, True, True], [True, False, True], [True] * 3, [False, True] * 9, [True] * 17],
)
def test_padding_chooses_nothing_and_gets_zeros(device, padding):
    block, padding = random_block(device), torch.tensor(padding, device=device)
    x = tokens_for(block, len(padding)).masked_fill(padding[:, None], torch.nan)
    result = check(block, x, padding=padding)
    assert (result.ids[padding] == -1).all() and not result.out[padding].any()


@pytest.mark.parametrize("tokens", [4, 18])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_broken_row_stays_by_itself(device, value, tokens):
    block = random_block(device)
    x = tokens_for(block, tokens)
    clean = block(x).out
    x[2, 7] = value
    result = check(block, x, rows=[0, 1, 3])
    assert torch.equal(result.out[[0, 1, 3]], clean[[0, 1, 3]])
    assert result.out[2].isnan().all() and result.ids[2].tolist() == [0, 1, 2]
    assert block(x[2:3]).out.isnan().all()


@pytest.mark.parametrize("tokens", [1, 3, 17])
@pytest.mark.parametrize("weights", ["block", "16-bit"])
def test_activations_beyond_float16(device, weights, tokens):
    block = random_block(device, weights)
    out = check(block, tokens_for(block, tokens) * 1e6, logits_for(block, torch.randn(tokens, 13))).out
    assert out.abs().max() > 1e10


def test_a_tokens_result_does_not_depend_on_its_neighbours(device):
    block = random_block(device)
    x = tokens_for(block, 6)
    assert torch.equal(block(x).out[[4, 1]], block(x[[4, 1]]).out)
    x, order = tokens_for(block, 40), torch.randperm(40)
    assert torch.equal(block(x).out[order], block(x[order]).out)


@pytest.mark.parametrize(("tokens", "hidden"), [(1, 256), (11, 1280), (17, 256), (130, 176), (1025, 128)])
def test_the_norm_before_the_router(device, tokens, hidden):
    block = random_block(device, "row", hidden=hidden, count=6)
    x, residual, weight = tokens_for(block, tokens), tokens_for(block, tokens), tokens_for(block, 1)[0] / 4
    normed, total, logits = block.norm_and_score(x, residual, weight, 1e-6)
    _, _, expected_total, expected = reference.add_rms_quant(x, residual, weight, 1e-6, keep=True)
    assert torch.equal(total, expected_total)
    torch.testing.assert_close(normed, expected, rtol=2**-7, atol=0)
    gates = torch.cat([block.router.weight, block.router.shared_gate]).double()
    torch.testing.assert_close(logits[:, :7].double(), normed.double() @ gates.T, rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize("output", [{"group_size": 128}, {"plain": True}], ids=["fp8", "plain"])
def test_the_next_norm_can_add_up_the_experts(device, output):
    block, found = random_block(device), []
    x, residual, weight = tokens_for(block, 18), tokens_for(block, 18), tokens_for(block, 1)[0] / 4
    padding = torch.arange(18, device=device) == 5

    def finish(out, terms):
        found.extend(add_rms_quant(out, residual, weight, 1e-6, terms=terms, **output))

    out, apart = (block(x, None, padding, each).out for each in (finish, None))
    assert torch.equal(out, apart)
    for ours, expected in zip(found, add_rms_quant(apart, residual, weight, 1e-6, **output), strict=True):
        assert expected is None or torch.equal(ours.float(), expected.float())


def test_wrong_arguments_are_named(device):
    block = random_block(device)
    router, routed, shared = block.router, block.routed, block.shared
    for arguments, message in (
        ((router, routed, None), "come together"),
        ((router._replace(top_k=13), routed, shared), "top_k is 13 of 12"),
        ((router._replace(weight=router.weight[1:]), routed, shared), "the router's weight must be"),
        (
            (router, routed._replace(down_scale=routed.down_scale[:, :1].clone()), shared),
            "neither for each row",
        ),
        ((router, routed._replace(gate_up_scale=None), shared), "FP8 with float32 scales"),
        ((router, routed, random_block(device, "row").shared), "size and format"),
    ):
        with pytest.raises(ValueError, match=message):
            MoeBlock(*arguments)
    with pytest.raises(ValueError, match=r"x must be torch.bfloat16 \[tokens, 256\]"):
        block(tokens_for(block, 2).half())
    with pytest.raises(ValueError, match="padding must be 2 bools"):
        block(tokens_for(block, 2), padding=torch.zeros(3, dtype=torch.bool))
