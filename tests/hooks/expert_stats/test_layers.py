"""Padding, load balancing, bypasses, DeepSeek-V4 and data parallelism, on vLLM's own layers."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from radiance_hooks.testing import cpu_environment

pytestmark = pytest.mark.server


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    from radiance_hooks.testing.checkpoints import write_checkpoint

    folder = tmp_path_factory.mktemp("layers")
    model = write_checkpoint(folder / "model", family="qwen3_5_moe")
    command = [sys.executable, Path(__file__).with_name("moe_layers.py"), model, folder / "rendezvous"]
    env = cpu_environment() | {"RADIANCE_HOOK_EXPERT_STATS__DIR": str(folder / "stats")}
    env["RADIANCE_LOG_FORMAT"] = "json"  # the console format leaves skipped layers to the verdict
    child = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert child.returncode == 0, child.stderr[-6000:]
    return json.loads(child.stdout.splitlines()[-1]) | {"log": child.stderr}


def column(result, name):
    return [layer[name] for layer in result["written"]]


def test_padding_and_warm_up_are_left_out(results):
    result = results["padding"]
    assert column(result, "counts") == result["counts"]
    assert column(result, "tokens") == [5, 5, 5]
    for ours, expected in zip(column(result, "weights"), result["weights"], strict=True):
        assert ours == pytest.approx(expected, abs=1e-6)


def test_experts_are_logical_under_load_balancing(results):
    result = results["load_balancer"]
    assert column(result, "counts") == result["counts"] != [result["physical"]]


def test_a_bypass_is_reported_and_never_written_as_zeros(results):
    monolithic, never, at_times, usual = results["bypasses"]["written"]
    assert (monolithic["counts"], never["counts"], never["weights"]) == (None, None, None)
    assert "Monolith runs a monolithic kernel" in monolithic["reason"]
    assert "bypasses vLLM's router" in never["reason"]
    assert (at_times["tokens"], at_times["served"], at_times["reason"]) == (3, 6, never["reason"])
    assert (usual["tokens"], usual["served"], usual["reason"]) == (6, 6, None)
    assert "stats.incomplete" in results["log"]
    assert monolithic["reason"] in results["log"]


@pytest.mark.parametrize(
    ("case", "experts"), [("deepseek", "MoERunner"), ("mega_moe", "DeepGemmMegaMoEExperts")]
)
def test_deepseek_v4(results, case, experts):
    assert results[case]["experts"] == experts
    assert column(results[case], "counts") == results[case]["counts"]
    assert [sum(weights) for weights in column(results[case], "weights")] == pytest.approx([5 * 1.5] * 2)


def test_the_ranks_count_each_token_once(results):
    counted = results["shares"]["counted"]
    assert list(counted.values()) == [["a0", "a1", "a2", "a3", "a4", "b0", "b1", "b2"]] * 4
    assert results["shares"]["unknown"] is None


def test_on_without_a_folder_says_so(results):
    state, reason = results["no_folder"]
    assert state == "skipped"
    assert "no folder is set. Name one in RADIANCE_HOOK_EXPERT_STATS__DIR" in reason
