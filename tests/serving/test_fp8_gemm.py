"""`fp8_gemm` and the hooks around it in real servers, in the layout of Qwen's published FP8 checkpoints."""

import pytest
from fused_sites import EVERY_SITE

from radiance_hooks.testing.server import MTP, model_classes

pytestmark = pytest.mark.server
matrix = pytest.mark.matrix

NVIDIA = ("--enforce-eager", *model_classes("nvidia"))
ON = {f"RADIANCE_HOOK_{hook}": "1" for hook in ("FP8_GEMM", "GDN_MERGE", "GDN_DECODE")}
FULL_INSTALL = {"VLLM_USE_DEEP_GEMM": "1"}  # vLLM's class for FlashInfer and DeepGEMM, on torch's arithmetic
# A small recurrent state beside wide attention heads makes the cache's blocks short, and so the shared prefix.
SHORT_BLOCKS = {"head_dim": 256, "num_key_value_heads": 4, "linear_num_key_heads": 4}
SHORT_BLOCKS |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
BLOCK = 32
# vLLM switches these on for block FP8, and has them for GPUs only.
NO_GPU_PASSES = ("-cc", '{"pass_config": {"fuse_norm_quant": false, "fuse_act_quant": false}}')


def sites(run, hook, rank=0):
    return {event.get("site") for event in run.events("hook.fired", hook=hook, rank=rank)}


@pytest.mark.parametrize(
    ("arguments", "ranks"),
    [
        pytest.param((*MTP, "-tp", "2"), 2, id="mtp-tp2", marks=matrix),
        pytest.param((), 1, id="plain"),
    ],
)
def test_requests_that_share_prefixes_and_arrive_during_decoding(checkpoint, server, run, arguments, ranks):
    model = checkpoint("qwen_fp8", multimodal=True, quantise_mtp=True, **SHORT_BLOCKS)
    common = model, *NVIDIA, "--language-model-only", "--block-size", str(BLOCK), *arguments

    def sharing(server):
        """With drafts, vLLM computes the last block of a match again."""
        return server.shared_logprobs(BLOCK * (2 if arguments else 1) + 2, steps=2)

    on, off = run(
        server(*common, env=FULL_INSTALL | ON, score=sharing),
        server(*common, env=FULL_INSTALL, hooks=False, score=sharing),
    )
    for rank in range(ranks):
        assert on.sites(rank) == EVERY_SITE | ({"after_all_reduce"} if ranks > 1 else set())
        assert sites(on, "fp8_gemm", rank) == {"block"}
        assert sites(on, "gdn_merge", rank) == {"16-bit beside block FP8"}
        assert sites(on, "gdn_decode", rank) == {"drafts" if arguments else "plain"}
    assert on.cached_tokens == off.cached_tokens > 0
    assert on.agrees_with(off)


@matrix
@pytest.mark.parametrize(
    ("weights", "options", "env", "probes"),
    [
        pytest.param("qwen_fp8", {}, FULL_INSTALL, ("WRONG_GEMM", "WRONG_NARROW_GEMM"), id="block"),
        pytest.param("fp8", {"quantise_ba": False}, {}, ("WRONG_GEMM",), id="per-channel"),
        pytest.param("static_fp8", {"quantise_ba": False}, {}, ("WRONG_GEMM",), id="static"),
        pytest.param("mxfp4", {"quantise_ba": False}, {}, ("WRONG_GEMM",), id="mxfp4"),
    ],
)
def test_each_gemm_agrees_with_stock_and_a_wrong_one_does_not(
    checkpoint, server, run, weights, options, env, probes
):
    common, ours = (checkpoint(weights, **options), *NVIDIA), env | ON | {"RADIANCE_HOOK_MXFP4_W4A8": "1"}
    off, on, *controls = run(
        server(*common, env=env, hooks=False),
        server(*common, env=ours),
        *(server(*common, env=ours | {f"RADIANCE_HOOK_{probe}": "1"}) for probe in probes),
    )
    assert sites(on, "mxfp4_w4a8" if weights == "mxfp4" else "fp8_gemm")
    assert sites(on, "gdn_merge")
    assert on.agrees_with(off)
    assert [control.agrees_with(off) for control in controls] == [False] * len(probes)


@matrix
@pytest.mark.parametrize(
    ("weights", "options", "env"),
    [
        pytest.param("qwen_fp8", {}, FULL_INSTALL, id="block-deep-gemm"),
        pytest.param("block_fp8", {}, {}, id="block-cutlass"),
        pytest.param("fp8", {"family": "qwen3_next", "num_experts": 2}, {}, id="per-channel-next"),
    ],
)
def test_one_compiled_graph_serves_few_tokens_and_many(checkpoint, server, run, weights, options, env):
    def short_and_long(server):
        return server.logprobs(["A few tokens", "More tokens than our GEMM takes. " * 3])

    model = checkpoint(weights, **options)
    on, off = run(
        server(model, *NO_GPU_PASSES, env=env | ON, score=short_and_long),
        server(model, *NO_GPU_PASSES, env=env, hooks=False, score=short_and_long),
    )
    assert on.events("hook.fired", hook="compile_key") and sites(on, "fp8_gemm")
    assert on.agrees_with(off)


@matrix
def test_a_reload_reaches_the_bound_gemms(checkpoint, server, run):
    model, other = (checkpoint("qwen_fp8", seed=seed) for seed in (0, 1))

    def reload(server):
        server.complete("before")
        server.post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(model)}})
        server.post("/reset_prefix_cache")

    env = FULL_INSTALL | ON | {"VLLM_SERVER_DEV_MODE": "1"}
    fresh, reloaded = run(server(model, *NVIDIA, env=env), server(other, *NVIDIA, env=env, first=reload))
    assert sites(reloaded, "fp8_gemm") == {"block"}
    assert reloaded.scores == fresh.scores
