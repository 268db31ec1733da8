"""`moe_block` against stock in real servers, on tiny checkpoints whose experts are really quantised."""

import base64
import io
import json

import numpy as np
import pytest

from radiance_hooks.testing.server import MTP, PROMPTS, model_classes

pytestmark = pytest.mark.server
EAGER = ("--enforce-eager", *model_classes("nvidia"))
ON = {"RADIANCE_HOOK_MOE_BLOCK": "1", "RADIANCE_REQUIRE": "moe_block"}
LEAN = {"RADIANCE_HOOK_LEAN_STEP": "1"}
WRONG = {"RADIANCE_HOOK_WRONG_EXPERTS": "1"}
matrix = pytest.mark.matrix


def sites(run, rank=0):
    return {event["site"]: event for event in run.events("hook.fired", hook="moe_block", rank=rank)}


def layers(run, model):
    return sum(event["layers"] for event in run.events("hook.applied", hook="moe_block", model=model, rank=0))


@matrix
def test_qwens_fp8_on_two_ranks_with_mtp(checkpoint, on_and_off, tmp_path):
    """`expert_stats` counts the tokens of steps that run on our kernels."""
    model = checkpoint("qwen_fp8", family="qwen3_5_moe", quantise_experts=True)
    counting = {
        "RADIANCE_HOOK_EXPERT_STATS__DIR": str(tmp_path),
        "RADIANCE_HOOK_MOE_BLOCK__MOST_TOKENS": "8192",
    }
    on, off = on_and_off(model, *EAGER, *MTP, "-tp", "2", env=ON | LEAN | counting)
    for rank in 0, 1:
        assert on.events("hook.fired", hook="lean_step", site="steady", rank=rank)
        experts = sites(on, rank)["experts"]
        assert (experts["format"], experts["shared_expert"]) == ("block FP8", True)
    assert layers(on, "target") >= 4 and layers(on, "draft") >= 1
    assert on.agrees_with(off)
    counted = [layer for file in tmp_path.glob("*.json") for layer in json.loads(file.read_text())["layers"]]
    target = [layer for layer in counted if layer["part"] == "target" and layer["counts"]]
    assert len(target) == 4
    assert all(sum(layer["counts"]) == 8 * layer["tokens"] >= 8 * len("".join(PROMPTS)) for layer in target)


@matrix
def test_16_bit_experts_under_expert_parallelism(checkpoint, server, run):
    common = checkpoint("bf16", family="qwen3_5_moe", quantise_experts=True), *EAGER
    on, off = run(
        server(*common, "-tp", "2", "--enable-expert-parallel", env=ON), server(*common, hooks=False)
    )
    assert sites(on, 0)["experts"]["format"] == sites(on, 1)["experts"]["format"] == "16-bit"
    assert on.agrees_with(off)


@matrix
def test_repacked_experts_at_every_size_ahead_of_static_fp8(checkpoint, on_and_off):
    """vLLM never calls the experts' own method then, and `w4a16` must still count as fired."""
    chain = {f"RADIANCE_HOOK_{hook}": "1" for hook in ("W4A16", "FP8_GEMM")}
    chain["RADIANCE_HOOK_MOE_BLOCK__MOST_TOKENS"] = "8192"
    on, off = on_and_off(checkpoint("nvfp4_mixed", family="qwen3_5_moe"), *EAGER, env=ON | chain)
    assert on.events("hook.fired", hook="w4a16", site="NVFP4 experts")
    assert "failed" not in on.reasons("moe_block") and on.agrees_with(off)


@matrix
def test_the_fused_norm_and_a_wrong_block(checkpoint, server, run):
    common = checkpoint("qwen_fp8", family="qwen3_5_moe", quantise_experts=True), *EAGER
    on, off, wrong = run(
        server(*common, env=ON), server(*common, hooks=False), server(*common, env=ON | WRONG)
    )
    assert set(sites(on)) == {"norm", "experts", "sum"}
    assert on.agrees_with(off) and not wrong.agrees_with(off)


@matrix
def test_long_prompts_with_the_sum_in_the_next_norm(checkpoint, on_and_off):
    model = checkpoint("qwen_fp8", family="qwen3_5_moe", quantise_experts=True)
    chain = {f"RADIANCE_HOOK_{hook}": "1" for hook in ("FUSED_QUANT", "FP8_GEMM")}
    on, off = on_and_off(model, *EAGER, env=ON | chain | {"RADIANCE_HOOK_MOE_BLOCK__MOST_TOKENS": "8192"})
    assert set(sites(on)) == {"norm", "experts", "sum"} and on.agrees_with(off)


@matrix
@pytest.mark.parametrize(
    ("weights", "options", "arguments", "found"),
    [
        (
            "fp8",
            {"family": "qwen3_5_moe", "quantise_experts": True, "quantise_ba": False},
            EAGER,
            ("FP8", True),
        ),
        ("bf16", {"family": "qwen3_5_moe"}, EAGER, ("16-bit", False)),
        ("block_fp8", {"family": "qwen3_next", "quantise_experts": True}, (), ("block FP8", True)),
        ("qwen_fp8", {"family": "qwen3_moe", "quantise_experts": True}, (), ("block FP8", False)),
    ],
    ids=["per-channel", "wider-shared-expert", "compiled-next", "compiled-qwen3"],
)
def test_other_layouts(checkpoint, on_and_off, weights, options, arguments, found):
    """Prompts are beyond `most_tokens` here, and stay with vLLM."""
    env = ON | {"RADIANCE_HOOK_MOE_BLOCK__MOST_TOKENS": "4"}
    on, off = on_and_off(checkpoint(weights, **options), *arguments, env=env)
    assert (sites(on)["experts"]["format"], sites(on)["experts"]["shared_expert"]) == found
    assert on.agrees_with(off)


@matrix
def test_routed_experts_are_returned(checkpoint, on_and_off):
    def routes(server):
        return np.load(
            io.BytesIO(base64.b64decode(server.complete(PROMPTS[0], max_tokens=1)["routed_experts"]))
        )

    model = checkpoint("bf16", family="qwen3_5_moe")
    on, off = on_and_off(model, *EAGER, "--enable-return-routed-experts", env=ON, score=routes)
    assert "experts" in sites(on) and on.scores.shape == off.scores.shape == (len(PROMPTS[0]), 4, 2)
    assert (on.scores == off.scores).mean() > 0.9 and len(np.unique(on.scores)) == 8


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("preset", "found"),
    [("35b-a3b-block-fp8-mtp", "block FP8"), ("35b-a3b-fp8", "FP8"), ("35b-a3b-bf16", "16-bit")],
)
def test_four_layers_of_the_35b_under_default_flags(tmp_path, server, run, preset, found):
    """Only the cache has a fixed size, so that several servers share the card."""
    from benchmarks.preset_server import write_preset

    common = (
        tmp_path,
        *write_preset(preset, tmp_path, layers=4),
        "--max-model-len",
        "8192",
        "--max-num-seqs",
        "256",
    )
    common += "--kv-cache-memory-bytes", "2G", "--gpu-memory-utilization", "0.02"
    options = {
        "gpu": True,
        "small": False,
        "score": lambda it: it.shared_logprobs(2200, steps=16, beside=8000) + it.logprobs(["w5 w9 w77"], 16),
    }
    auto = {"RADIANCE_HOOK_FUSED_QUANT": "auto", "RADIANCE_HOOK_ATTN_QUANT": "auto"}
    on, off = run(server(*common, env=auto, **options), server(*common, hooks=False, **options))
    assert set(sites(on)) >= {"norm", "experts", *["sum"] * (found != "16-bit")}
    assert (sites(on)["experts"]["format"], sites(on)["experts"]["shared_expert"]) == (found, True)
    assert on.agrees_with(off)
