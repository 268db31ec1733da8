"""`expert_stats` in a real `vllm serve`, against vLLM's own export of each token's experts."""

import base64
import io
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from metrics_page import wait_for_metric

from radiance_hooks.engine.versions import SUPPORTED
from radiance_hooks.formats.experts import stats_file, usage
from radiance_hooks.testing.releases import release_path
from radiance_hooks.testing.server import MTP, Server, model_classes

pytestmark = pytest.mark.server
EXPORT = ("--enable-return-routed-experts",)  # it needs the prefix cache, so no two prompts start alike
REQUESTS = (("The quick brown fox", 3), ("def f(x):", 2), ("1 2 3", 4))


def checkpoint(folder, family="qwen3_5_moe", **config):
    from radiance_hooks.testing.checkpoints import write_checkpoint

    return write_checkpoint(folder / "model", family=family, **config)


def counting(folder, period=3600):
    return {
        "DS_STATS_DIR": str(folder / "stats"),
        "RADIANCE_HOOK_EXPERT_STATS__PERIOD": str(period),
        "RADIANCE_REQUIRE": "expert_stats",
    }


def exported_routes(server, requests=REQUESTS):
    """Send the requests together. Returns the ids that vLLM reports, as [tokens, layers, k]."""
    with ThreadPoolExecutor(len(requests)) as pool:
        choices = list(pool.map(lambda request: server.complete(request[0], max_tokens=request[1]), requests))
    routes = np.concatenate([np.load(io.BytesIO(base64.b64decode(c["routed_experts"]))) for c in choices])
    assert len(routes) == sum(len(prompt) + new - 1 for prompt, new in requests)
    return routes


def assert_counts_equal(folder, routes):
    layers = usage.load([folder / "stats"]).layers
    expected = [np.bincount(ids.ravel(), minlength=8).tolist() for ids in routes.swapaxes(0, 1)]
    assert [layer.counts for layer in layers] == expected
    for layer in layers:
        assert (layer.tokens, layer.served, layer.note) == (len(routes), len(routes), None)
        assert sum(layer.weights) == pytest.approx(len(routes), rel=1e-5)  # a token's weights add up to one


def records(folder):
    return [stats_file.read(file) for file in sorted((folder / "stats").glob("*.json"))]


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def tokens_of(folder, part):
    return [layer.tokens for layer in usage.load([folder / "stats"]).layers if layer.part == part]


def verified(server):
    """By vLLM's metrics: the steps that verified drafts, and the drafts in them."""
    metrics, stem = server.get("/metrics"), "vllm:spec_decode_num_"
    return [
        int(float(re.search(rf"^{stem}{name}_total\S* (.*)", metrics, re.M)[1]))
        for name in ("drafts", "draft_tokens")
    ]


def test_a_token_counts_once_under_tensor_parallelism(tmp_path):
    arguments = *EXPORT, "--enforce-eager", "-tp", "2", *model_classes("nvidia")
    env = counting(tmp_path) | {"RADIANCE_HOOK_LEAN_STEP": "1"}  # it prepares steady steps without vLLM
    with Server(checkpoint(tmp_path), *arguments, env=env, folder=tmp_path) as server:
        (at_start,) = wait_for(lambda: records(tmp_path))
        assert [(layer.tokens, layer.counts) for layer in at_start.layers] == [(0, None)] * 4  # no warm-up
        routes = np.concatenate([exported_routes(server), exported_routes(server, [("x", 4)])])
    assert server.events("hook.fired", hook="lean_step", site="steady")
    assert_counts_equal(tmp_path, routes)  # the period is an hour, so the shutdown wrote this
    assert [(record.complete, record.origin["tp_rank"]) for record in records(tmp_path)] == [(True, 0)]
    assert [event["rank"] for event in server.events("hook.fired", hook="expert_stats")] == [0]


@pytest.mark.matrix
def test_drafts_an_unwritable_folder_and_a_kill(tmp_path):
    model, env = checkpoint(tmp_path, "qwen3_next"), counting(tmp_path, period=0.5)
    with Server(model, *MTP, "--enforce-eager", env=env, folder=tmp_path) as server:
        (file,) = wait_for(lambda: list((tmp_path / "stats").glob("*.json")))
        before, aside = file.read_bytes(), tmp_path / "aside"
        file.parent.rename(aside)
        file.parent.touch()  # in the way until it is removed
        server.complete("abcdefg", max_tokens=1)
        wait_for(lambda: server.events("stats.unwritable"))
        server.complete("hij", max_tokens=1)
        assert (aside / file.name).read_bytes() == before
        file.parent.unlink()
        wait_for(file.exists)
        wait_for(lambda: tokens_of(tmp_path, "target") == [10] * 4)  # nothing was lost meanwhile
        assert tokens_of(tmp_path, "draft") == [10]  # a request that is about to end gets no second draft
        worst = max(
            layer.imbalance() for layer in usage.load([tmp_path / "stats"]).layers if layer.part == "target"
        )
        wait_for_metric(server, "radiance_expert_imbalance", lambda value: value == pytest.approx(worst))

        server.complete("klmno", max_tokens=3)
        steps, drafts = verified(server)
        wait_for(lambda: tokens_of(tmp_path, "target") == [15 + steps + drafts] * 4)
        assert steps > 0
        # A pass for each second draft. A file may be written between a step's target and its drafts.
        wait_for(lambda: tokens_of(tmp_path, "draft") == [15 + steps + drafts + steps])
        os.killpg(server.process.pid, signal.SIGKILL)
    (record,) = records(tmp_path)
    assert not record.complete
    assert [layer.part for layer in record.layers] == ["target"] * 4 + ["draft"]
    assert all(sum(layer.counts) == 2 * layer.tokens for layer in record.layers)
    warnings = [event["reason"] for event in server.events("stats.unwritable", level="warning")]
    assert [reason.partition(".")[0] for reason in warnings] == ["Not a directory"]


@pytest.mark.matrix
def test_a_restart_adds_a_file_in_a_compiled_model(tmp_path):
    """The second server, on the oldest release and its V1 runner, even reuses the first one's run id."""
    model, env = checkpoint(tmp_path), counting(tmp_path) | {"RADIANCE_RUN_ID": "same"}
    cache = {"VLLM_CACHE_ROOT": str(tmp_path / "cache")}
    with Server(model, *EXPORT, env=env | cache, folder=tmp_path) as server:
        first = exported_routes(server)
    (earlier,) = records(tmp_path)
    env |= {"VLLM_USE_V2_MODEL_RUNNER": "0"}
    old = [release_path(SUPPORTED[0])]
    with Server(model, *EXPORT, "--enforce-eager", env=env, path=old, folder=tmp_path) as server:
        second = exported_routes(server, REQUESTS[1:])
    assert records(tmp_path)[0] == earlier
    assert [record.origin["vllm"] for record in records(tmp_path)] == [SUPPORTED[-1], SUPPORTED[0]]
    assert_counts_equal(tmp_path, np.concatenate([first, second]))


@pytest.mark.matrix
@pytest.mark.parametrize(("version", "runner"), [("0.31.0", "1"), ("0.29.0", "0")])
def test_drafts_on_an_older_release(tmp_path, version, runner):
    # Without M-RoPE: stock's older proposer fails on a text-only checkpoint that has it.
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
    model, old = checkpoint(tmp_path, rope_parameters=rope), [release_path(version)]
    env = counting(tmp_path) | {"VLLM_USE_V2_MODEL_RUNNER": runner}
    with Server(model, *MTP, "--enforce-eager", env=env, path=old, folder=tmp_path) as server:
        server.complete("abcdefg", max_tokens=1)
    assert (tokens_of(tmp_path, "target"), tokens_of(tmp_path, "draft")) == ([7] * 4, [7 + 1])


def on_the_card(folder, *arguments):
    """Callers capture few graph sizes, so that nearly every step is padded."""
    from radiance_hooks.testing.checkpoints import WIDE_HEADS

    arguments += "--moe-backend", "triton"
    model = checkpoint(folder, **WIDE_HEADS, layer_types=["full_attention"] * 4)  # GDN is slow to compile
    return Server(model, *arguments, env=counting(folder, period=0.05), gpu=True, folder=folder)


@pytest.mark.gpu
def test_counts_under_cuda_graphs(tmp_path):
    graphs = "--cudagraph-capture-sizes", "4", "32"
    with on_the_card(tmp_path, *EXPORT, *graphs) as server:
        requests = ("The quick brown fox", 40), ("def f(x):", 25), ("1 2 3 " * 30, 60)
        routes = np.concatenate([exported_routes(server, requests), exported_routes(server, [("alone", 30)])])
    assert "Graph capturing finished" in server.output()
    assert_counts_equal(tmp_path, routes)


@pytest.mark.gpu
def test_drafts_under_cuda_graphs(tmp_path):
    with on_the_card(
        tmp_path, *MTP, "--no-async-scheduling", "--cudagraph-capture-sizes", "12", "36"
    ) as server:
        server.complete("abcdefg", max_tokens=30)
        steps, drafts = verified(server)
    assert tokens_of(tmp_path, "target") == [7 + steps + drafts] * 4
    # Each step but perhaps the last runs one more pass, on one token, for its second draft.
    assert tokens_of(tmp_path, "draft")[0] - (7 + steps + drafts) in (steps, steps + 1)
