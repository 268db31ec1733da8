"""`w4a16` in real servers, on the published 4-bit layouts."""

import pytest

from radiance_hooks.testing.server import MTP, model_classes

pytestmark = pytest.mark.server

EAGER, TP2 = ("--enforce-eager", *model_classes("nvidia")), ("-tp", "2")
ON = {"RADIANCE_HOOK_W4A16": "1", "RADIANCE_HOOK_GDN_DECODE": "1", "VLLM_SERVER_DEV_MODE": "1"}
ON |= {"RADIANCE_HOOK_FP8_GEMM": "1"}
ON |= {"RADIANCE_HOOK_MOE_BLOCK": "1", "RADIANCE_HOOK_MOE_BLOCK__MOST_TOKENS": "4"}  # prompts have more
MOE = {"family": "qwen3_5_moe"}
MLP_SITES = {"add_rms", "silu"}
SITES = {
    "awq": MLP_SITES | {"gdn"},
    "gptq": MLP_SITES,
    "autoround": {"add_rms", "gdn"},
    "nvfp4_all": MLP_SITES | {"gdn"},
    "nvfp4_mixed": MLP_SITES | {"gdn"},
}


def reloading(model):
    def reload(server):
        server.complete("before", max_tokens=1)
        server.post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(model)}})
        server.post("/reset_prefix_cache")

    return reload


def taken(run, rank=0):
    """The formats that ran, and how many layers of the target have our GEMM."""
    applied = run.events("hook.applied", hook="w4a16", verb="post_load", model="target", rank=rank)
    fired = run.events("hook.fired", hook="w4a16", rank=rank)
    return {event["site"] for event in fired}, sum(event["layers"] for event in applied)


def further(*values, name):
    return pytest.param(*values, marks=pytest.mark.matrix, id=name)


@pytest.mark.parametrize(
    ("weights", "options", "arguments", "mode", "expected"),
    [
        pytest.param("awq", {}, (*EAGER, *TP2), "direct", ({"INT4"}, 16), id="awq"),
        # Stock 0.36 deletes a symmetric GPTQ linear's zero points, and then cannot reload it directly.
        further("gptq", {}, (*EAGER, *TP2, "--dtype", "half"), "layerwise", ({"INT4"}, 8), name="gptq"),
        further(
            "autoround", MOE, (*EAGER, *MTP), "layerwise", ({"INT4", "INT4 experts"}, 12), name="autoround"
        ),
        further("nvfp4_mixed", {}, (*EAGER, *TP2, *MTP), "layerwise", ({"NVFP4"}, 9), name="nvfp4"),
        further("nvfp4_all", {}, (*EAGER, *TP2), "layerwise", ({"NVFP4"}, 16), name="nvfp4-all"),
        further("nvfp4_mixed", {}, model_classes("generic"), "direct", ({"NVFP4"}, 9), name="nvfp4-compiled"),
    ],
)
def test_it_agrees_with_stock_after_a_reload(
    checkpoint, server, run, weights, options, arguments, mode, expected
):
    """It starts on other weights, so anything that the reload left stale would show."""
    model, other = (checkpoint(weights, seed=seed, **options) for seed in (0, 1))
    on, off = run(
        server(other, *arguments, env=ON | {"VLLM_RELOAD_MODE": mode}, first=reloading(model)),
        server(model, *EAGER, hooks=False),
    )
    for rank in range(1 + ("-tp" in arguments)):
        assert taken(on, rank) == expected
        assert on.sites(rank) - {"gate"} == (SITES[weights] if "--enforce-eager" in arguments else set())
        assert on.events("hook.fired", hook="gdn_decode", rank=rank)
    assert on.agrees_with(off)


@pytest.mark.parametrize(
    ("weights", "options", "arguments", "mode", "site"),
    [
        further("gptq", MOE, (*EAGER, *TP2), "layerwise", "INT4", name="gptq"),
        further("awq", MOE, (*EAGER, *TP2), "direct", "INT4", name="awq"),
        further("nvfp4_experts", MOE, (*EAGER, *TP2, *MTP), "direct", "NVFP4", name="nvfp4"),
        further("nvfp4_mixed", MOE, model_classes("generic"), "layerwise", "NVFP4", name="nvfp4-compiled"),
        further("mxfp4", MOE | {"quantise_experts": True}, EAGER, "layerwise", "MXFP4", name="mxfp4"),
    ],
)
def test_routed_experts_agree_with_stock_after_a_reload(
    checkpoint, server, run, weights, options, arguments, mode, site
):
    """Decode steps run in `moe_block`, and prompts behind vLLM's router."""
    model, other = (checkpoint(weights, seed=seed, **options) for seed in (0, 1))
    on, off = run(
        server(other, *arguments, env=ON | {"VLLM_RELOAD_MODE": mode}, first=reloading(model)),
        server(model, *EAGER, hooks=False),
    )
    for rank in range(1 + ("-tp" in arguments)):
        assert f"{site} experts" in taken(on, rank)[0]
        assert on.events("hook.fired", hook="moe_block", format="4-bit", rank=rank)
    assert on.agrees_with(off)


@pytest.mark.matrix
def test_it_is_off_by_default_on_other_cards(checkpoint, on_and_off):
    auto, off = on_and_off(checkpoint("gptq"), *EAGER)
    assert taken(auto) == (set(), 0)
    assert "from sm_80 on. Set RADIANCE_HOOK_W4A16=1" in auto.reasons("w4a16")
    assert auto.scores == off.scores


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("weights", "options", "mode", "expected"),
    [
        ("autoround", {}, "layerwise", ({"INT4"}, 16)),
        ("awq", {}, "auto", ({"INT4"}, 16)),
        ("nvfp4_mixed", {}, "auto", ({"NVFP4"}, 9)),
        ("gptq", MOE, "auto", ({"INT4 experts"}, 4)),
        ("nvfp4_experts", MOE, "auto", ({"NVFP4 experts"}, 4)),
    ],
)
def test_on_the_card_under_cuda_graphs(checkpoint, server, run, weights, options, mode, expected):
    model, other = (checkpoint(weights, seed=seed, **options) for seed in (0, 1))
    card = "--gdn-prefill-backend", "triton", "--cudagraph-capture-sizes", "1", "3", "32"
    on, off = run(
        server(other, *card, gpu=True, env=ON | {"VLLM_RELOAD_MODE": mode}, first=reloading(model)),
        server(model, *card, gpu=True, hooks=False),
    )
    assert "Capturing" in on.output and taken(on) == expected
    assert on.agrees_with(off)
