"""`moe_block` on blocks that do more than their weights show. Nothing tells it what that is."""

import pytest
from hooks.decisions import table

ODD_SHARED_EXPERTS = ["rotation", "odd_bias", "odd_scale", "odd_forward_hook", "odd_late_forward_hook"]


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    settings = ["on", *ODD_SHARED_EXPERTS, "odd_routed_scale"]
    rows = [
        {"weights": "fp8", "family": "experts", "settings": f"moe_block_only {each}"} for each in settings
    ]
    results = table.load(rows, tmp_path_factory.mktemp("odd-blocks")).values()
    assert not [result["error"] for result in results if "error" in result]
    return dict(zip(settings, results, strict=True))


def shared_expert_included(result):
    return {
        e["shared_expert"] for e in result["events"] if e["event"] == "hook.fired" and "shared_expert" in e
    }


def test_a_plain_block_is_ours_with_its_shared_expert(loaded):
    assert shared_expert_included(loaded["on"]) == {True}
    assert loaded["on"]["calls"]["moe_block"] == {"norm": 4, "experts": 4}


@pytest.mark.parametrize("setting", ODD_SHARED_EXPERTS)
def test_vllm_runs_an_odd_shared_expert_beside_our_kernels(loaded, setting):
    assert shared_expert_included(loaded[setting]) == {False}
    assert loaded[setting]["calls"]["moe_block"] == {"norm": 4, "experts": 4}


def test_a_router_that_gets_a_forward_hook_later_is_called(loaded):
    assert "router" in {event.get("site") for event in loaded["odd_late_forward_hook"]["events"]}


@pytest.mark.matrix
def test_the_faint_results_of_dummy_weights_in_float16_hide_nothing(tmp_path):
    settings = "moe_block_only float16 dummy", "moe_block_only float16 dummy odd_forward_hook"
    rows = [{"weights": "bf16", "family": "experts", "settings": each} for each in settings]
    assert list(map(shared_expert_included, table.load(rows, tmp_path).values())) == [{True}, {False}]


def test_odd_routed_experts_stay_with_vllm(loaded):
    assert loaded["odd_routed_scale"]["calls"]["moe_block"] == {}
    assert "the MoE block" in " ".join(table.reasons(loaded["odd_routed_scale"], "moe_block"))
