"""The pattern pass in a real `vllm serve`, against stock."""

import json
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from radiance_hooks.engine.versions import SUPPORTED
from radiance_hooks.testing.releases import release_path
from radiance_hooks.testing.server import Server, logprob_gaps

pytestmark = pytest.mark.server
ON = {"RADIANCE_HOOK_ATTN_QUANT": "1", "RADIANCE_REQUIRE": "attn_quant"}
THIRD_PARTY = {"RADIANCE_HOOKS_CONFIG": str(Path(__file__).parent / "third_party" / "hooks.toml")}
# With one graph, 0.29 switches on an MLA pass that exists only on a GPU.
ONE_GRAPH = (
    "--compilation-config",
    '{"splitting_ops": [], "pass_config": {"fuse_rope_kvcache_cat_mla": false}}',
)
# vLLM compiles identical pieces once: of three layers, the first two share the piece after attention.
LAYERS, PIECES = 3, 2


def serve(model, name, *arguments, env=None, cache=None, **options):
    """The stopped server and its scores. Without `env` it is stock."""
    folder = model.parent / name
    caches = {"VLLM_CACHE_ROOT": str(model.parent / (cache or name) / "cache")}
    with Server(
        model, *arguments, hooks=bool(env), env=caches | (env or {}), folder=folder, **options
    ) as server:
        return server, server.logprobs(steps=2)


def matches(server, hook="attn_quant"):
    return {event["site"]: event.get("matches") for event in server.events("hook.fired", hook=hook)}


def generated_code(server):
    files = [file for file in (server.folder / "cache").rglob("*.py") if "inductor" in str(file)]
    return "".join(file.read_text() for file in files)


def assert_close(ours, stock):
    """A last-bit difference becomes another FP8 code downstream."""
    gaps = logprob_gaps(ours, stock)
    print(f"{len(gaps)} log-probabilities: mean gap {statistics.mean(gaps):.3f}, largest {max(gaps):.3f}")
    assert len(gaps) > 60
    assert statistics.mean(gaps) < 0.08
    assert max(gaps) < 0.3


@pytest.mark.matrix
def test_gated_attention_is_fused_beside_a_third_partys_pass(checkpoint):
    model = checkpoint("Afmoe", "fp8")
    server, scores = serve(model, "on", env=ON | THIRD_PARTY)
    assert matches(server) == {"pattern": PIECES}
    assert matches(server, "tanh_silu") == {"silu": PIECES}
    assert "torch.ops.radiance_kernels.gate_mul_quant.default(" in generated_code(server)
    (record,) = server.folder.rglob("*.radiance.json")  # what a start from the cached graph will report
    assert ["attn_quant", "pattern", {"site": "pattern", "matches": PIECES}] in json.loads(record.read_text())
    assert_close(scores, serve(model, "stock", "--enforce-eager")[1])


@pytest.mark.matrix
def test_one_pattern_serves_every_layer_and_a_cached_graph_reports_it(checkpoint):
    model, old = checkpoint("Afmoe", "static"), [release_path(SUPPORTED[0])]
    env = ON | {
        "VLLM_USE_AOT_COMPILE": "0"
    }  # so that the graph is traced again, and only Inductor's work is cached
    server, scores = serve(model, "cold", *ONE_GRAPH, env=env, path=old)
    assert matches(server) == {"pattern": LAYERS}
    again, same_scores = serve(model, "warm", *ONE_GRAPH, env=env, path=old, cache="cold")
    assert [(e["matches"], e["cached"]) for e in again.events("hook.fired", hook="attn_quant")] == [
        (LAYERS, True)
    ]
    assert same_scores == scores


@pytest.mark.matrix
def test_the_wrapper_serves_static_fp8(checkpoint):
    model, env = checkpoint("Qwen", "static"), ON | {"RADIANCE_HOOK_FUSED_QUANT": "0"}
    server, scores = serve(model, "on", "--enforce-eager", env=env)
    assert matches(server) == {"gate": None}
    assert_close(scores, serve(model, "stock", "--enforce-eager")[1])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "weights", "arguments", "expected"),
    [
        pytest.param("Afmoe", "fp8", (), {"pattern": PIECES}, id="gated"),
        pytest.param(
            "Llama", "static", ("--attention-backend", "TRITON_ATTN"), {"vllm_pass": LAYERS}, id="vllm"
        ),
    ],
)
def test_on_the_card(checkpoint, family, weights, arguments, expected):
    model, arguments = checkpoint(family, weights), (*arguments, "--cudagraph-capture-sizes", "4", "32")
    with ThreadPoolExecutor() as pool:
        stock = pool.submit(serve, model, "stock", *arguments, gpu=True)
        server, scores = serve(model, "on", *arguments, env=ON, gpu=True)
    assert_close(scores, stock.result()[1])
    assert matches(server) == expected
    assert ("radiance_kernels.gate_mul_quant" in generated_code(server)) == ("pattern" in expected)
