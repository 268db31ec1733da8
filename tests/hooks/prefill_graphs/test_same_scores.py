"""`prefill_graphs` against stock: on the CPU without graphs, and on a card under vLLM's default graphs."""

import json
import operator
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hooks.lean_step.arms import mtp

from radiance_hooks.testing import cpu_environment, private_environment
from radiance_hooks.testing.server import model_classes

pytestmark = pytest.mark.server
SCRIPT = Path(__file__).with_name("scripted_prefills.py")
FEW_HEADS = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}  # the interpreter is slow
MEAN_GAP, LARGEST_GAP = 0.15, 0.3  # the last bit of a BF16 logit moves a whole row by 0.06


def both_arms(run_script, folder, environment, job, variables):
    log = folder / "events.jsonl"
    on = variables | {"RADIANCE_LOG": str(log), "RADIANCE_STRICT": "1"}

    def run(hooks):
        return run_script(
            SCRIPT, json.dumps(job | {"hooks": hooks}), environment=environment | (on if hooks else {})
        )

    with ThreadPoolExecutor(2) as pool:
        ours, stock = pool.map(run, (True, False))
    events = map(json.loads, log.read_text().splitlines())
    fired = {e["site"]: e for e in events if e["event"] == "hook.fired" and e["hook"] == "prefill_graphs"}
    return ours, stock, fired


def disagreeing(ours, stock):
    """Each request is judged by itself."""
    assert ours.keys() == stock.keys()
    found = {}
    for name in stock:
        rows = zip(ours[name]["rows"], stock[name]["rows"], strict=name != "bystander")
        gaps = [abs(a[token] - b[token]) for a, b in rows for token in a.keys() & b.keys()]
        found[name] = statistics.mean(gaps), max(gaps)
        assert ours[name]["cached"] == stock[name]["cached"]
        assert all(map(operator.eq, ours[name]["tokens"], stock[name]["tokens"])), "the contexts differ"
    print(
        f"{len(found)} requests. The worst mean gap and largest gap:",
        *map(max, zip(*found.values(), strict=True)),
    )
    return {name: gaps for name, gaps in found.items() if gaps[0] >= MEAN_GAP or gaps[1] >= LARGEST_GAP}


def assert_same_scores(ours, stock):
    assert not disagreeing(ours["scores"], stock["scores"])
    assert max(request["cached"] for request in ours["scores"].values()) >= ours["block"]
    assert list(disagreeing(ours["control"], stock["control"])) != []


@pytest.mark.parametrize("drafts", [pytest.param(0, marks=pytest.mark.matrix), 2])
def test_on_the_cpu(tmp_path, run_script, drafts):
    """Without graphs every prefill of up to 128 tokens runs on our kernels, and the longer ones on vLLM's."""
    from radiance_hooks.testing.checkpoints import write_checkpoint

    llm = {
        "model": str(write_checkpoint(tmp_path / "model", **FEW_HEADS)),
        "enforce_eager": True,
        "block_size": 64,
    }
    llm |= {
        "max_model_len": 256,
        "max_num_batched_tokens": 256,
        "max_num_seqs": 4,
        "gpu_memory_utilization": 0.02,
    }
    llm |= {
        "kv_cache_memory_bytes": 64 << 20,
        "model_class_overrides": json.loads(model_classes("nvidia")[1]),
    }
    lengths = {"alone": [1], "beside": [3], "burst": [1, 2, 7], "after_prefix": [3, 5]}
    job = {"llm": llm | (mtp(drafts) if drafts else {}), **lengths}
    ours, stock, fired = both_arms(
        run_script, tmp_path, cpu_environment(), job, {"RADIANCE_HOOK_PREFILL_GRAPHS": "1"}
    )
    assert list(fired) == ["gdn", "sizes"]
    assert ours["rehearsal"] == {"padded": [2, 8, 8, 9], "in the config": [2]}
    assert_same_scores(ours, stock)


@pytest.mark.gpu
@pytest.mark.parametrize(("drafts", "warm_up_once"), [(0, "1"), (3, "0")])
def test_on_both_sides_of_every_graph_size(tmp_path, run_script, drafts, warm_up_once):
    from radiance_hooks.testing.checkpoints import WIDE_HEADS, write_checkpoint

    model = write_checkpoint(tmp_path / "model", max_position_embeddings=9216, **WIDE_HEADS)
    llm = {"model": str(model), "block_size": 320, "max_num_batched_tokens": 8192, "max_num_seqs": 256}
    llm |= {"kv_cache_memory_bytes": 2 << 30, "gpu_memory_utilization": 0.02}
    llm |= {"compilation_config": {"decode_cudagraph_capture_request_sizes": [1, 4, 32]}}
    further = [size * quarters // 4 for size in (512, 1024, 2048, 4096) for quarters in (5, 6, 7, 8)]
    sizes = [1, 2, 4, *range(8, 256, 8), *range(256, 513, 16), *further]
    alone = sorted({size + beyond for size in (*sizes, 319, 639, 959) for beyond in (0, 1)})
    lengths = {"alone": alone, "beside": [length - 1 - drafts for length in alone if length > 1 + drafts]}
    lengths |= {"burst": list(range(1, 26, 2)), "after_prefix": [9, 1, 2, 70, 319, 320, 321, 1100]}
    job = {"llm": llm | (mtp(drafts) if drafts else {}), "uneven_checkpoint": True, **lengths}
    environment = private_environment() | {"VLLM_CUDAGRAPH_WARMUP_ONCE_PER_REGIME": warm_up_once}
    ours, stock, fired = both_arms(run_script, tmp_path, environment, job, {})
    assert fired["sizes"]["added"] == further and "gdn" in fired
    assert ours["scores"]["after the uneven checkpoint"]["cached"] >= ours["block"]
    assert set(stock["breaks"].values()) == {4}
    assert ours["breaks"] == {str(size): 1 if size <= 4096 else 4 for size in sizes}
    assert_same_scores(ours, stock)
