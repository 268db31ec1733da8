"""The race on real vLLM workers. The CPU's own times would always favour vLLM, so most cases have a made-up clock."""

import json
import math
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from toy_project import ROOT

from radiance_hooks.testing import cpu_environment
from radiance_hooks.testing.checkpoints import write_checkpoint
from radiance_hooks.testing.server import Server, model_classes

PROBES = {
    "RADIANCE_HOOKS_CONFIG": str(Path(__file__).with_name("probes") / "hooks.toml"),
    "RADIANCE_RACE": "1",
}
PROBES |= {
    f"RADIANCE_HOOK_{name}": "0" for name in ("PACKED_BF16", "BF16_GEMM", "PREFILL_GRAPHS", "GDN_MERGE")
}
EAGER = "--enforce-eager", *model_classes("nvidia")
SLOWER = "vLLM's own kernel is as fast or faster"


def clock(**options):
    named = {f"RADIANCE_HOOK_MADE_UP_CLOCK__{name.upper()}": str(value) for name, value in options.items()}
    return {"RADIANCE_HOOK_MADE_UP_CLOCK": "1"} | named


# The weights, the store, and further variables. They run in this order.
CASES = {
    "fast": ("qwen_fp8", "a", clock()),
    "again": ("qwen_fp8", "a", clock(ours=500)),
    "slow": ("qwen_fp8", "b", clock(ours=99)),
    "forced": ("qwen_fp8", "b", clock() | {"RADIANCE_HOOK_FP8_GEMM": "1"}),
    "few": ("qwen_fp8", "c", clock(from_tokens=17, spread=30)),
    "wrong": ("qwen_fp8", "a", clock() | {"RADIANCE_HOOK_WRONG_GEMM": "1"}),
    "untimed": ("qwen_fp8", "d", {"RADIANCE_RACE": "0"}),
    "int4": ("gptq", "file", clock()),
    "int4 few": ("gptq", "e", clock(from_tokens=33)),
    "int4 real": ("gptq", "f", {"RADIANCE_HOOK_MOE_BLOCK": "0", "RADIANCE_HOOK_GDN_DECODE": "0"}),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("races")
    for weights in "qwen_fp8", "gptq":
        write_checkpoint(made / weights, weights, family="qwen3_5_moe", quantise_experts=True)
    (made / "file").mkdir()
    (made / "file" / "radiance_hooks").write_text("no folder, so the store cannot be written")
    return made


def load(folder, cases):
    listed = [
        {
            "arguments": ["--model", str(folder / weights), *EAGER],
            "environment": PROBES | {"VLLM_CACHE_ROOT": str(folder / store)} | variables,
        }
        for weights, store, variables in cases.values()
    ]
    (folder / "cases.json").write_text(json.dumps(listed))
    command = sys.executable, Path(__file__).with_name("races.py"), folder / "cases.json"
    subprocess.run(
        command, env=cpu_environment() | {"PYTHONPATH": str(ROOT / "tests")}, check=True, timeout=900
    )
    found = {name: json.loads((folder / f"{at}.json").read_text()) for at, name in enumerate(cases)}
    assert not [each["error"] for each in found.values() if "error" in each]
    return {name: each["calls"] for name, each in found.items()}


@pytest.fixture(scope="module")
def loaded(folder):
    return load(folder, CASES)


def stored(folder, name):
    return sorted((folder / name).glob("radiance_hooks/races/*/*.json"))


def test_a_faster_kernel_runs_and_each_shape_is_timed_once(loaded, folder):
    fast = loaded["fast"]
    assert {race["hook"] for race in fast["races"].values()} == {"fp8_gemm", "moe_block", "gdn_decode"}
    assert {(race["speed_up"], race["runs"]) for race in fast["races"].values()} == {(2, "ours")}
    assert len(fast["gemms"]) > len(fast["timed"]) == len(stored(folder, "a"))
    assert all(few and many for few, many, _ in fast["gemms"])
    assert fast["gdn"] == 3 and fast["blocks"] == [sys.maxsize] * 4


def test_a_later_start_times_nothing_and_decides_alike(loaded):
    assert loaded["again"] == loaded["fast"] | {"timed": []}


def test_a_kernel_that_is_not_clearly_faster_leaves_the_layer_to_vllm(loaded):
    slow = loaded["slow"]
    assert not (slow["gemms"] or slow["blocks"] or slow["gdn"])
    assert all(SLOWER in slow["reasons"][hook] for hook in ("fp8_gemm", "moe_block", "gdn_decode"))
    assert {race["runs"] for race in slow["races"].values()} == {"vLLM's"}


def test_switching_a_hook_on_overrules_its_race(loaded):
    assert loaded["forced"]["gemms"] == loaded["fast"]["gemms"] and not loaded["forced"]["blocks"]


def test_each_bucket_decides_for_itself_and_a_noisy_race_is_not_stored(loaded, folder):
    assert {(few, many) for few, many, _ in loaded["few"]["gemms"]} == {(True, False)}
    assert loaded["few"]["blocks"] == [16] * 4 and not stored(folder, "c")


def test_a_winner_that_is_wrong_fails_its_check(loaded):
    assert (
        not loaded["wrong"]["gemms"] and "failed its check at load" in loaded["wrong"]["reasons"]["fp8_gemm"]
    )


def test_without_a_race_only_hopper_has_a_reason_to_trust_our_kernels(loaded):
    assert not (loaded["untimed"]["gemms"] or loaded["untimed"]["timed"])
    assert "have not been timed on this card" in loaded["untimed"]["reasons"]["fp8_gemm"]


def test_weights_are_repacked_only_if_no_bucket_loses_and_a_store_need_not_be_writable(loaded):
    assert loaded["int4"]["experts"] == 4 and loaded["int4"]["races"]
    for name in "int4 few", "int4 real":
        assert not (loaded[name]["gemms"] or loaded[name]["experts"])
        assert SLOWER in loaded[name]["reasons"]["w4a16"]


@pytest.mark.matrix
def test_tune_stores_better_plans_and_a_damaged_store_means_another_race(loaded, folder):
    environment = cpu_environment() | PROBES | clock() | {"VLLM_CACHE_ROOT": str(folder / "tuned")}
    (folder / "config").mkdir()
    (folder / "config" / "config.json").write_bytes((folder / "qwen_fp8" / "config.json").read_bytes())
    small = (
        "--max-model-len=64",
        "--max-num-seqs=2",
        "--max-num-batched-tokens=64",
        "--gpu-memory-utilization=0.02",
    )
    command = sys.executable, "-m", "radiance_hooks", "tune", folder / "config", "--", *EAGER, *small
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0 and "2.11x" in done.stdout and "bucket" in done.stderr, done.stderr
    files = stored(folder, "tuned")
    kept = [file for file in files if "fp8_gemm" in file.read_text()]
    damaged = [file for file in files if file not in kept]
    damaged[0].write_bytes(b"\xff\x00")
    damaged[1].write_text(damaged[1].read_text().replace("100", "10"))
    later = load(folder, {"later": ("qwen_fp8", "tuned", clock())})["later"]
    assert len(later["timed"]) == 2 and later["blocks"] and later["gdn"]
    assert (
        {groups for *_, groups in later["gemms"]} == {1} != {groups for *_, groups in loaded["fast"]["gemms"]}
    )


@pytest.mark.server
@pytest.mark.matrix
def test_ranks_decide_alike_and_the_server_says_what_won(folder):
    variables = PROBES | clock(by_rank=100) | {"VLLM_CACHE_ROOT": str(folder / "file")}
    variables |= {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    with Server(folder / "qwen_fp8", *EAGER, "-tp", "2", env=variables) as server:
        assert server.complete("Hello")["text"]
        lines = [
            line for line in server.get("/metrics").splitlines() if line.startswith("radiance_race_speed_up")
        ]
    by_rank = [
        {line.replace(f'rank="{rank}"', "") for line in lines if f'rank="{rank}"' in line} for rank in "01"
    ]
    assert by_rank[0] == by_rank[1] and len(by_rank[0]) == len(server.events("hooks.ready")[0]["races"]) > 4


def test_a_tuned_plan_for_few_tokens_serves_no_larger_step():
    from radiance_hooks.hooks.moe_block.race import tuned_plans
    from radiance_hooks.race.store import Lap

    block = SimpleNamespace(choices={16: "few", math.inf: "many"}, plan_for=lambda tokens: "few")
    laps = [Lap(1, 1, 2), Lap(4, 1, 2), Lap(6, 1, 2, "tuned")]
    assert tuned_plans(block, laps) == {1: "few", 4: "few", 8: "tuned", math.inf: "many"}
