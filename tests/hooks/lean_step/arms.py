"""Runs scripted engines with and without `lean_step` and `fused_sampler`, and says what must hold between them."""

import json
from pathlib import Path

from radiance_hooks.engine import config
from radiance_hooks.engine.schema import COMPILE_KEY, LIFECYCLE

HOOKS = "lean_step", "fused_sampler"
SCRIPT = Path(__file__).with_name("scripted_engine.py")


def mtp(drafts):
    """Random weights would have nearly every draft rejected, so the seeds decide."""
    rates = [0.7, 0.4, 0.2][:drafts]
    synthetic = {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": rates}
    return {"speculative_config": {"method": "mtp", "num_speculative_tokens": drafts} | synthetic}


def limits(model, block):
    return {
        "model": str(model),
        "block_size": block,
        "max_model_len": 4 * block,
        "max_num_batched_tokens": 4 * block,
        "max_num_seqs": 4,
        "enable_prefix_caching": True,
        "gpu_memory_utilization": 0.02,
        "limit_mm_per_prompt": {"image": 1, "video": 0},
        "skip_mm_profiling": True,
    }


def run_arm(run_script, environment, job, log=None):
    """With a `log`, `lean_step` and `fused_sampler` are on, and no other hook. Without one it is stock vLLM."""
    if log:
        others = set(config.load({}).hooks) - {LIFECYCLE, COMPILE_KEY}
        environment = environment | {f"RADIANCE_HOOK_{name.upper()}": "0" for name in others}
        environment |= {"RADIANCE_HOOK_LEAN_STEP": "1", "RADIANCE_HOOK_FUSED_SAMPLER": "1"}
        environment |= {"RADIANCE_REQUIRE": "lean_step,fused_sampler"}
        environment |= {"RADIANCE_LOG": str(log), "RADIANCE_STRICT": "1"}
    found = run_script(SCRIPT, json.dumps(job | {"hooks": bool(log)}), environment=environment)
    events = map(json.loads, log.read_text().splitlines()) if log else ()
    return found | {"events": [event for event in events if event.get("hook") in HOOKS]}


def sites(arm, hook="lean_step"):
    return [e["site"] for e in arm["events"] if (e["event"], e["hook"]) == ("hook.fired", hook)]


def assert_same_tokens_for_less_work(on, off):
    print("calls with the hook:", on["calls"], "and in stock:", off["calls"])
    assert on["calls"]["steps"] == off["calls"]["steps"] == off["calls"]["batches"]
    assert on["mixed"] == off["mixed"]
    assert on["seen"] == off["seen"]
    assert on["sampled"] == off["sampled"] and len(on["sampled"]) == 4
    routes = set(sites(on, "fused_sampler"))
    assert "stock" in routes and (
        {"sample", "sample_processed"} < routes or {"verify", "verify_processed"} < routes
    )
    assert set(on["mixed"]) == {"greedy", "warm", "cancelled", "cached", "preempted"}
    assert on["counters"]["vllm:num_preemptions"] == off["counters"]["vllm:num_preemptions"] > 0
    assert on["calls"]["batches"] < 0.7 * off["calls"]["batches"]
    assert on["calls"]["metadata"] < 0.9 * off["calls"]["metadata"]
    assert {"steady", "quiet"} < set(sites(on)) and len(sites(on)) == len(set(sites(on)))
    assert not [event for event in on["events"] if event["level"] in ("warning", "error")]


def assert_control_is_caught(on, off):
    wrong, right = on["control"]["alone"], off["control"]["alone"]
    assert wrong["logprobs"][:2] == right["logprobs"][:2] and wrong["logprobs"] != right["logprobs"]
