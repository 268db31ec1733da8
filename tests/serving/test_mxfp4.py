"""`mxfp4_w4a8` and `gdn_merge` in real servers. On the CPU, stock runs MXFP4 with 16-bit activations."""

import json
import shutil

import pytest
from fused_sites import EVERY_SITE

from radiance_hooks.testing.releases import release_path
from radiance_hooks.testing.server import MTP, model_classes

pytestmark = pytest.mark.server
matrix = pytest.mark.matrix

NVIDIA, AMD = (("--enforce-eager", *model_classes(vendor)) for vendor in ("nvidia", "amd"))
ON = {"RADIANCE_MXFP4_W4A8": "1", "RADIANCE_GDN_MERGE_INPROJ": "1", "VLLM_SERVER_DEV_MODE": "1"}
UNFUSED = {"RADIANCE_HOOK_FUSED_QUANT": "0", "RADIANCE_HOOK_ATTN_QUANT": "0"}
UNMERGED = {"RADIANCE_HOOK_GDN_MERGE": "0"}
PACKED = {"RADIANCE_HOOK_PACKED_ANYWHERE": "1"}
GDN_LAYERS = 3


def reloading(model, sleep=False):
    def reload(server):
        server.complete("before")
        if sleep:
            server.post("/sleep?level=2")
            server.post("/wake_up")
        server.post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(model)}})
        server.post("/reset_prefix_cache")

    return reload


def backends(run, rank=0):
    return {event["site"] for event in run.events("hook.fired", hook="mxfp4_w4a8", rank=rank)}


def merges(run, rank=0):
    fired = run.events("hook.fired", hook="gdn_merge", rank=rank)
    return [(event["site"], event["layers"], event["launches_saved"]) for event in fired]


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("mxfp4", quantise_mtp=True)


@pytest.fixture(scope="module")
def runs(model, server, run):
    return run(server(model, *NVIDIA, env=ON), server(model, *NVIDIA, hooks=False))


def test_the_producers_feed_the_merged_gemm(runs):
    on, off = runs
    assert on.sites() == EVERY_SITE
    assert backends(on) == {"portable"}
    assert merges(on) == [("MXFP4", GDN_LAYERS, GDN_LAYERS)]
    assert on.agrees_with(off)


@matrix
def test_drafts_and_tensor_parallelism_after_a_reload(checkpoint, model, server, run, runs):
    """It starts on other weights, so anything that the reload left stale would show."""
    other = checkpoint("mxfp4", quantise_mtp=True, seed=1)
    env = ON | {"RADIANCE_HOOK_GDN_DECODE": "1"}
    [on] = run(server(other, *NVIDIA, *MTP, "-tp", "2", env=env, first=reloading(model)))
    for rank in 0, 1:
        assert on.events("hook.fired", hook="gdn_decode", site="drafts", rank=rank)
        assert backends(on, rank) == {"portable"}
        assert merges(on, rank) == [("MXFP4", GDN_LAYERS, GDN_LAYERS)]
        assert on.events("hook.applied", hook="mxfp4_w4a8", model="draft", rank=rank)
    assert on.agrees_with(runs[1])


@matrix
def test_merging_changes_no_bit_with_or_without_the_producers(model, server, run, runs):
    fused, plain, plain_merged = run(
        *(server(model, *NVIDIA, env=ON | env) for env in (UNMERGED, UNMERGED | UNFUSED, UNFUSED))
    )
    assert merges(fused) == merges(plain) == []
    assert merges(plain_merged) == [("MXFP4", GDN_LAYERS, 2 * GDN_LAYERS)]
    assert fused.scores == runs[0].scores
    assert plain.agrees_with(runs[1]) and plain_merged.agrees_with(runs[1])


@matrix
@pytest.mark.parametrize(
    ("weights", "family", "arguments", "site"),
    [
        pytest.param("fp8", "qwen3_5", AMD, "FP8", id="fp8-amd"),
        pytest.param("mxfp4", "qwen3_next", ("--enforce-eager",), "MXFP4", id="mxfp4-interleaved"),
        pytest.param("bf16", "qwen3_next", (), "16-bit", id="bf16-interleaved-compiled"),
    ],
)
def test_other_formats_merge_and_reload(checkpoint, server, run, weights, family, arguments, site):
    every_expert = {"num_experts": 2, "num_experts_per_tok": 2} if family == "qwen3_next" else {}
    model, other = (checkpoint(weights, family=family, seed=seed, **every_expert) for seed in (0, 1))
    env = ON | {"RADIANCE_HOOK_GDN_DECODE": "1"}
    on, off = run(
        server(other, *arguments, env=env, first=reloading(model)), server(model, *arguments, hooks=False)
    )
    assert on.events("hook.fired", hook="gdn_decode", site="plain")
    assert merges(on) == [(site, GDN_LAYERS, GDN_LAYERS)]
    assert on.agrees_with(off)


@pytest.fixture(scope="module")
def unfoldable(model, tmp_path_factory):
    """One block of one `down_proj` lies 30 binades below the rest of its row."""
    from safetensors.torch import load_file, save_file

    folder = shutil.copytree(model, tmp_path_factory.mktemp("unfoldable"), dirs_exist_ok=True)
    tensors = load_file(model / "model.safetensors")
    tensors["model.layers.1.mlp.down_proj.weight_scale"][5, 2] -= 30
    save_file(tensors, folder / "model.safetensors")
    return folder


@matrix
@pytest.mark.parametrize("mode", ["default", "direct"])
def test_the_packed_layout_reloads_exactly_or_says_that_it_rounds(
    checkpoint, model, unfoldable, server, runs, mode
):
    other = checkpoint("mxfp4", quantise_mtp=True, seed=1)
    asked = {"VLLM_RELOAD_MODE": mode} if mode == "direct" else {}
    with server(other, *NVIDIA, env=ON | PACKED | asked) as packed:
        reloading(model)(packed)
        packed.scores = packed.logprobs()
        assert "has rounded" not in str(packed.events("hook.skipped"))
        reloading(unfoldable)(packed)
        assert packed.complete("after", max_tokens=1)
    assert "has rounded model.layers.1.mlp.down_proj" in str(packed.events("hook.skipped", hook="mxfp4_w4a8"))
    assert runs[0].agrees_with(packed)
    assert backends(packed) == {"hopper"}
    if mode == "default":
        assert merges(packed) == [("packed MXFP4", GDN_LAYERS, GDN_LAYERS)]
    else:
        assert "asks for direct weight reload" in str(packed.events("hook.skipped", hook="gdn_merge"))


@matrix
def test_a_layer_that_cannot_be_folded_takes_the_exact_path(unfoldable, server, run):
    [on] = run(server(unfoldable, *NVIDIA, env=ON | PACKED))
    assert backends(on) == {"hopper", "portable"}
    assert "a down_proj takes the slower, portable GEMM: the block scales" in on.reasons("mxfp4_w4a8")


@matrix
def test_quark_weights_run_a_16_bit_ba_beside_our_gemm(checkpoint, server, run, tmp_path):
    from safetensors.torch import load_file, save_file

    plain = checkpoint("mxfp4", quantise_ba=False)
    quark = shutil.copytree(plain, tmp_path / "quark")
    tensors = load_file(plain / "model.safetensors")
    save_file({name.removesuffix("_packed"): t for name, t in tensors.items()}, quark / "model.safetensors")
    config = json.loads((quark / "config.json").read_text())
    fp4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "ch_axis": -1, "scale_format": "e8m0"}
    scheme = {"weight": fp4 | {"is_dynamic": False}, "input_tensors": fp4 | {"is_dynamic": True}}
    config["quantization_config"] = {
        "quant_method": "quark",
        "export": {"pack_method": "reorder", "weight_format": "real_quantized", "kv_cache_group": []},
        "exclude": config["quantization_config"]["ignore"],
        "global_quant_config": scheme | {"bias": None, "output_tensors": None},
        **{f"{kind}_quant_config": {} for kind in ("layer", "layer_type", "kv_cache")},
    }
    (quark / "config.json").write_text(json.dumps(config))
    on, off = run(server(quark, *NVIDIA, env=ON), server(plain, *NVIDIA, hooks=False))
    assert backends(on) == {"portable"} and on.sites() == EVERY_SITE
    assert merges(on) == [("16-bit beside MXFP4", GDN_LAYERS, 0)]
    assert on.agrees_with(off)


@matrix
@pytest.mark.parametrize("version", ["0.29.0", "0.31.0"])
def test_older_releases_in_the_compiled_graph(model, server, run, runs, version):
    [on] = run(server(model, env=ON, path=[release_path(version)]))
    assert f"version {version}" in on.output
    assert backends(on) == {"portable"} and on.sites() == EVERY_SITE
    assert merges(on) == [("MXFP4", GDN_LAYERS, GDN_LAYERS)]
    assert on.agrees_with(runs[1])


@matrix
def test_it_is_opt_in_where_stock_has_16_bit_activations(model, server, run, runs):
    [auto] = run(server(model, *NVIDIA, env={"RADIANCE_HOOK_GDN_MERGE": "1"}))
    assert "results would change. Set RADIANCE_HOOK_MXFP4_W4A8=1" in auto.reasons("mxfp4_w4a8")
    assert "not on mxfp4_w4a8" in auto.reasons("gdn_merge")
    assert auto.scores == runs[1].scores


CARD = (
    "--gdn-prefill-backend",
    "triton",
    "--no-enable-prefix-caching",
    "--cudagraph-capture-sizes",
    "1",
    "3",
    "32",
)


@pytest.mark.gpu
def test_on_the_card_under_cuda_graphs(checkpoint, server, run):
    from concurrent.futures import ThreadPoolExecutor

    from radiance_hooks.testing.checkpoints import WIDE_HEADS

    model, other = (checkpoint("mxfp4", quantise_mtp=True, seed=seed, **WIDE_HEADS) for seed in (0, 1))
    ours = ON | dict.fromkeys(("RADIANCE_HOOK_MXFP4_W4A8", "RADIANCE_HOOK_GDN_MERGE"), "auto")
    humming = ON | {"RADIANCE_HOOK_MXFP4_W4A8__BACKEND": "humming"}
    servers = (
        server(model, *CARD, gpu=True, hooks=False),
        server(model, *CARD, gpu=True, env=ours),
        server(model, *CARD, *MTP, gpu=True, env=ours),
        server(model, *CARD, gpu=True, env=humming),
        server(other, *CARD, "--enable-sleep-mode", gpu=True, env=ours, first=reloading(model, sleep=True)),
    )
    with ThreadPoolExecutor(len(servers)) as pool:
        (off,), (on,), (drafting,), (fed,), (woken,) = pool.map(run, servers)
    assert "Capturing" in on.output
    assert (backends(on), backends(drafting), backends(fed)) == ({"hopper"}, {"hopper"}, {"humming"})
    assert merges(on) == merges(drafting) == [("packed MXFP4", GDN_LAYERS, GDN_LAYERS)]
    assert on.sites() == fed.sites() == drafting.sites() == EVERY_SITE
    assert on.events("hook.fired", hook="gdn_decode", site="plain")
    assert drafting.events("hook.fired", hook="gdn_decode", site="drafts")
    assert [each.agrees_with(off) for each in (on, drafting, fed)] == [True] * 3
    assert woken.scores == on.scores
