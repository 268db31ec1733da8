"""Two ranks against stock, with the all-reduces deferred into the norms as in a full install."""

import pytest
from speed_hooks import ON

from radiance_hooks.testing.server import MTP, PROMPTS, model_classes

pytestmark = pytest.mark.server
matrix = pytest.mark.matrix
EAGER = "--enforce-eager", *model_classes("nvidia")
DEEP_GEMM = {"VLLM_USE_DEEP_GEMM": "1"}
NUMA = {"VLLM_CPU_SIM_MULTI_NUMA": "1"}  # or each replica needs a NUMA node of its own
MOE = {"family": "qwen3_5_moe", "quantise_experts": True}
EP = "--enable-expert-parallel"
HOPPERS_EP = EP, "--moe-backend", "flashinfer_cutlass"  # which vLLM chooses there for block FP8


def sites(run, hook, **rank):
    return {event["site"] for event in run.events("hook.fired", hook=hook, **rank)}


def with_plain_requests(server):
    """Without log-probabilities the sampler keeps to its shard. With them it must give the same tokens."""
    options = {"temperature": 1, "top_k": 20, "presence_penalty": 1.5, "seed": 3, "max_tokens": 5}
    assert server.complete("Hi", **options)["text"] == server.complete("Hi", logprobs=1, **options)["text"]
    return server.logprobs()


@pytest.fixture
def beside_stock(server, run):
    def both(model, *arguments, env=(), **options):
        stock = server(model, *EAGER, *arguments, hooks=False, env=DEEP_GEMM | NUMA)
        return run(server(model, *EAGER, *arguments, env=ON | DEEP_GEMM | NUMA | dict(env), **options), stock)

    return both


def test_experts_on_two_ranks_with_drafts(checkpoint, beside_stock):
    on, off = beside_stock(
        checkpoint("qwen_fp8", **MOE), "-tp", "2", *HOPPERS_EP, *MTP, score=with_plain_requests
    )
    for rank in 0, 1:
        assert "add_rms" in sites(on, "fused_quant", rank=rank)
        assert sites(on, "moe_block", rank=rank) == {"norm", "experts"}
        assert sites(on, "fused_sampler", rank=rank) >= {"verify_shards", "verify"}
        assert "steady" in sites(on, "lean_step", rank=rank)
    assert on.agrees_with(off)


@matrix
@pytest.mark.parametrize("weights", ["qwen_fp8", "fp8", "autoround"])
def test_a_dense_model(checkpoint, beside_stock, weights):
    on, off = beside_stock(checkpoint(weights), "-tp", "2", score=with_plain_requests)
    assert "add_rms" in sites(on, "fused_quant", rank=1) and "sample_shards" in sites(
        on, "fused_sampler", rank=1
    )
    assert ("after_all_reduce" in sites(on, "fused_quant", rank=1)) == (weights == "qwen_fp8")
    assert on.agrees_with(off)


@matrix
def test_four_bit_experts_on_two_ranks(checkpoint, beside_stock):
    on, off = beside_stock(
        checkpoint("gptq", family="qwen3_5_moe"),
        "-tp",
        "2",
        EP,
        env={"RADIANCE_HOOK_MOE_BLOCK__MOST_TOKENS": "4"},
    )
    assert "INT4 experts" in sites(on, "w4a16", rank=1) and "experts" in sites(on, "moe_block", rank=1)
    assert on.agrees_with(off)


@matrix
def test_a_rank_that_fails_its_checks_still_meets_the_other_in_every_collective(checkpoint, beside_stock):
    on, off = beside_stock(
        checkpoint("qwen_fp8", **MOE), "-tp", "2", env={"RADIANCE_HOOK_ONE_RANK_FAILS": "1"}
    )
    assert "after_all_reduce" in sites(on, "fused_quant", rank=0) and not sites(on, "fused_quant", rank=1)
    assert "no memory on purpose" in on.reasons("moe_block") and on.agrees_with(off)


@matrix
@pytest.mark.parametrize("further", [HOPPERS_EP, (EP, *MTP), ()], ids=["experts", "drafts", "sharded"])
def test_two_replicas_of_which_one_is_idle(checkpoint, beside_stock, further):
    model, arguments = checkpoint("qwen_fp8", **MOE), ("-dp", "2", "--api-server-count", "1", *further)
    on, off = beside_stock(
        model, *arguments, env={"RADIANCE_HOOK_MOE_BLOCK__MOST_TOKENS": str(4 * len(PROMPTS[0]))}
    )
    assert sites(on, "moe_block", dp_rank=0) == sites(on, "moe_block", dp_rank=1) == {"dispatched"}
    assert "steady" in sites(on, "lean_step") and on.agrees_with(off)
