"""Up to how many tokens `moe_block` takes a step."""

import sys
from types import SimpleNamespace

import pytest
from vllm.model_executor.layers.fused_moe.experts.cutlass_moe import CutlassExpertsFp8
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

import radiance_hooks
from radiance_hooks.hooks.moe_block.sizes import largest_step
from radiance_hooks.testing.moe_blocks import random_block


@pytest.mark.parametrize(
    ("weights", "back_end", "on_hopper", "cap", "expected"),
    [
        ("block", TritonExperts, True, 0, sys.maxsize),
        ("16-bit", TritonExperts, True, 0, sys.maxsize),
        ("int4", TritonExperts, True, 0, sys.maxsize),
        ("row", TritonExperts, True, 0, 128),
        ("block", CutlassExpertsFp8, True, 0, 128),
        ("block", TritonExperts, False, 0, 32),
        ("block", CutlassExpertsFp8, True, 5000, 5000),
    ],
)
def test_large_steps_are_ours_only_where_they_were_timed(
    monkeypatch, weights, back_end, on_hopper, cap, expected
):
    monkeypatch.setattr(radiance_hooks, "options", lambda hook: {"most_tokens": cap})
    block = random_block("cpu", weights, 8, 2, 128, 128)
    monkeypatch.setattr("radiance_kernels.moe.plans.is_hopper", lambda device: on_hopper)
    kernel = SimpleNamespace(fused_experts=object.__new__(back_end))
    assert (
        largest_step(SimpleNamespace(quant_method=SimpleNamespace(moe_kernel=kernel)), block.routed, 2, 8)
        == expected
    )


def test_a_race_against_a_back_end_that_is_not_tuned_yet_wins_no_large_steps(monkeypatch):
    monkeypatch.setattr(radiance_hooks, "options", lambda hook: {"most_tokens": 0})
    routed = random_block("cpu", "16-bit", 8, 2, 128, 128).routed
    for back_end, expected in (
        (object.__new__(TritonExperts), 4096),
        (type("FlashInferExperts", (), {})(), 128),
    ):
        method = SimpleNamespace(moe_kernel=SimpleNamespace(fused_experts=back_end))
        assert largest_step(SimpleNamespace(quant_method=method), routed, 2, 8, won=4096) == expected
