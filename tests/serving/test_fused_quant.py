"""Real servers with the hooks on against the hooks off."""

import re

import pytest
from fused_sites import EVERY_SITE

from radiance_hooks.testing.releases import release_path
from radiance_hooks.testing.server import MTP, model_classes

pytestmark = pytest.mark.server
matrix = pytest.mark.matrix

EAGER = ("--enforce-eager",)
NVIDIA, AMD = (*EAGER, *model_classes("nvidia")), (*EAGER, *model_classes("amd"))
WATCH_QUANT = {"RADIANCE_HOOK_STANDALONE_QUANT": "1"}


@pytest.fixture(scope="module")
def nvidia(checkpoint, on_and_off):
    switches = {"RADIANCE_REQUIRE": "fused_quant,attn_quant", "RADIANCE_HOOK_BROKEN_STEP": "1"}
    return on_and_off(checkpoint(), *NVIDIA, env=WATCH_QUANT | switches)


@pytest.fixture(scope="module")
def altered(checkpoint, server, run):
    one_site = {"RADIANCE_FUSED_NORM_QUANT_GDN": "0", "RADIANCE_HOOK_FUSED_QUANT__ADD_RMS": "0"}
    one_site |= WATCH_QUANT | {"RADIANCE_HOOK_ATTN_QUANT": "auto"}
    environments = {"RADIANCE_HOOK_WRONG_KERNEL": "1"}, one_site
    return run(*(server(checkpoint(), *NVIDIA, env=env) for env in environments))


def test_nvidia_classes_agree_with_stock(nvidia):
    on, off = nvidia
    assert on.sites() == EVERY_SITE
    assert on.agrees_with(off)
    assert "[radiance]" not in off.output


def test_no_linear_quantises_its_own_input(nvidia, altered):
    [summary] = nvidia[0].events("hook.summary", hook="standalone_quant", at="ready", rank=0)
    assert not nvidia[0].events("hook.fired", hook="standalone_quant")
    assert (summary["state"], summary["level"]) == ("applied", "info")
    assert altered[1].events("hook.fired", hook="standalone_quant")


def test_a_failing_step_leaves_its_layers_stock(nvidia):
    """The step ruins every layer before it raises, and the comparison with stock still holds."""
    assert nvidia[0].events(
        "hook.failed", hook="broken_step", layers=4, reason="ValueError: broken on purpose"
    )


def test_the_verdict_names_the_failed_step(nvidia, project):
    [ready] = nvidia[0].events("hooks.ready", level="warning")
    assert ready["failed"] == {"broken_step": "ValueError: broken on purpose"}
    assert 'radiance_hook_state{hook="broken_step",rank="0",state="failed"} 1.0' in nvidia[0].metrics
    refused = project.cli("report", "-", "--strict", input=nvidia[0].output, code=1)
    assert refused.stdout.startswith(ready["verdict"]) and "broken_step failed" in refused.stderr


def test_a_wrong_kernel_fails_the_comparison(nvidia, altered):
    assert altered[0].events("hook.fired", hook="wrong_kernel")
    assert not altered[0].agrees_with(nvidia[1])


def test_each_site_has_its_switch_and_auto_says_how_to_switch_on(nvidia, altered):
    assert altered[1].sites() == {"silu"}
    assert "the option gdn is off" in altered[1].reasons("fused_quant")
    assert "Set RADIANCE_HOOK_ATTN_QUANT=1" in altered[1].reasons("attn_quant")
    assert altered[1].agrees_with(nvidia[1])


@pytest.fixture(scope="module")
def compiled(checkpoint, server, run):
    """Stock goes first, so that its graph is in the cache."""
    model = checkpoint(quantise_ba=False)
    [off] = run(server(model, hooks=False))
    [on] = run(server(model, env=WATCH_QUANT))
    return model, on, off


def test_compiled_classes_never_replay_stocks_graph(compiled):
    _, on, off = compiled
    assert on.sites() == EVERY_SITE
    assert on.agrees_with(off) and on.scores != off.scores
    assert not on.events("hook.fired", hook="standalone_quant")
    assert not on.events("hook.fired", cached=True)


@matrix
def test_each_compiled_graph_is_replayed_for_its_own_hooks(compiled, server, run):
    model, on, off = compiled
    on_again, off_again = run(server(model, env=WATCH_QUANT), server(model, hooks=False))
    assert on_again.sites() == EVERY_SITE
    assert len(on_again.events("hook.fired", cached=True)) == len(EVERY_SITE)
    assert (on_again.scores, off_again.scores) == (on.scores, off.scores)
    assert "Directly load AOT compilation" in off_again.output


@pytest.mark.matrix
def test_mtp_under_tensor_parallelism(checkpoint, on_and_off):
    on, off = on_and_off(checkpoint(quantise_mtp=True), *NVIDIA, *MTP, "-tp", "2")
    assert on.sites(rank=0) == on.sites(rank=1) >= {"silu", "gate", "add_rms"}
    assert on.agrees_with(off)
    assert "packed GDN op" in on.reasons("fused_quant")
    assert {r["rank"] for r in on.events("hook.applied", hook="fused_quant", model="draft")} == {0, 1}
    assert float(re.search(r"(?m)^vllm:spec_decode_num_draft_tokens_total\S* (\S+)", on.metrics)[1]) > 0


@matrix
@pytest.mark.parametrize(
    ("weights", "options", "arguments"),
    [
        pytest.param("block_fp8", {"multimodal": True}, NVIDIA, id="nvidia-block-multimodal"),
        pytest.param("fp8", {"quantise_ba": False, "output_gate_type": "sigmoid"}, AMD, id="amd-sigmoid"),
        pytest.param("fp8", {"family": "qwen3_5_moe", "multimodal": True}, NVIDIA, id="nvidia-moe"),
        pytest.param("fp8", {"family": "qwen3_5_moe"}, AMD, id="amd-moe"),
        pytest.param("fp8", {"family": "qwen3_5_moe"}, (), id="compiled-moe"),
        pytest.param("fp8", {"family": "qwen3_next"}, (), id="compiled-next"),
    ],
)
def test_other_models_agree_with_stock(checkpoint, on_and_off, weights, options, arguments):
    if "family" in options:  # a last-bit difference must not send a token to another expert
        options = options | {"num_experts": 2, "num_experts_per_tok": 2}
    on, off = on_and_off(checkpoint(weights, **options), *arguments)
    assert on.sites() == EVERY_SITE
    assert on.agrees_with(off)
    assert ("MoE router" in on.reasons("fused_quant")) == ("family" in options)


@matrix
def test_our_gdn_norm_under_compiled_speculative_decoding(checkpoint, on_and_off):
    on, off = on_and_off(
        checkpoint(quantise_mtp=True), *MTP, env={"RADIANCE_HOOK_FUSED_QUANT__GDN_SPECULATIVE": "1"}
    )
    assert on.sites() == EVERY_SITE
    assert on.agrees_with(off)


@matrix
def test_weights_quantised_while_loading(checkpoint, on_and_off):
    on, off = on_and_off(checkpoint("bf16"), *NVIDIA, "--quantization", "fp8_per_channel")
    assert on.sites() == EVERY_SITE
    assert on.agrees_with(off)


@matrix
@pytest.mark.parametrize("version", ["0.29.0", "0.31.0"])
def test_older_releases_fuse_in_the_compiled_graph(checkpoint, on_and_off, version):
    on, off = on_and_off(checkpoint(), path=[release_path(version)], env=WATCH_QUANT)
    assert f"version {version}" in on.output
    assert on.sites() == EVERY_SITE
    assert on.agrees_with(off)
    assert on.events("hook.fired", hook="compile_key")
    assert not on.events("hook.failed") and not on.events("hook.fired", hook="standalone_quant")
    for summary in on.events("hook.summary", at="ready"):
        assert (
            summary["state"] == "fired"
            or summary["hook"] == "standalone_quant"
            or summary["state"] == "skipped"
        )
