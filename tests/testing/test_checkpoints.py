"""A quantised tiny checkpoint holds the BF16 one's weights, as far as its format can."""

import pytest
from stored_weights import expanded

from radiance_hooks.testing.checkpoints import WIDE_EXPERTS, WIDE_HEADS, write_checkpoint

OPTIONS = {"family": "qwen3_5_moe", "quantise_experts": True, "num_experts": 2, "num_experts_per_tok": 1}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return expanded(write_checkpoint(tmp_path_factory.mktemp("bf16"), **OPTIONS))[0]


@pytest.mark.parametrize(
    ("weights", "error", "drafter"),
    [
        ("fp8", 0.03, False),
        ("block_fp8", 0.03, False),
        ("qwen_fp8", 0.03, True),
        ("gptq", 0.13, False),
        ("awq", 0.1, False),
        ("autoround", 0.13, False),
        ("nvfp4_experts", 0.11, False),
        ("nvfp4_all", 0.11, False),
        ("nvfp4_mixed", 0.11, False),
    ],
)
def test_the_stored_weights_are_the_original_ones_rounded(tmp_path, original, weights, error, drafter):
    found, quantised = expanded(write_checkpoint(tmp_path, weights, **OPTIONS))
    assert found.keys() == original.keys()
    for name, weight in original.items():
        relative = (found[name] - weight).norm() / weight.norm()
        assert 0 < relative < error if name.removesuffix(".weight") in quantised else relative == 0, name
    assert sum(".experts." in layer for layer in quantised) == 2 * 3 * (4 + drafter)
    shape = WIDE_EXPERTS["moe_intermediate_size"], WIDE_HEADS["hidden_size"]
    assert found["model.layers.0.mlp.experts.1.up_proj.weight"].shape == shape


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "fp8", "quantise_experts": True}, "qwen3_5 is dense"),
        ({"weights": "nvfp4_experts"}, "needs a model with routed experts"),
        ({"family": "qwen3_moe", "multimodal": True}, "no multimodal layout"),
    ],
)
def test_options_that_do_not_go_together_are_named(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        write_checkpoint(tmp_path, **options)
