"""`lean_step` against stock under CUDA graphs and asynchronous scheduling. It needs a full vLLM install."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from hooks.lean_step import arms

from radiance_hooks.testing import private_environment

pytestmark = [pytest.mark.gpu, pytest.mark.server]
BLOCK = 320


@pytest.fixture(scope="module")
def engines(tmp_path_factory, run_script):
    """All start side by side. Stock runs twice, to tell a fault of the hook from a card that does not repeat."""
    from radiance_hooks.testing.checkpoints import WIDE_HEADS, write_checkpoint

    folder = tmp_path_factory.mktemp("lean_step")
    model = write_checkpoint(folder / "model", multimodal=True, **WIDE_HEADS)
    environment = private_environment() | {"VLLM_TRITON_FORCE_FIRST_CONFIG": "1"}  # tuning picks by the clock
    started = {}
    with ThreadPoolExecutor(6) as pool:
        for name, llm in {"plain": {}, "mtp": arms.mtp(3)}.items():
            job = {"llm": arms.limits(model, BLOCK) | {"kv_cache_memory_bytes": 256 << 20} | llm}
            logs = folder / f"{name}.jsonl", None, None
            started[name] = [pool.submit(arms.run_arm, run_script, environment, job, log) for log in logs]
    return started


@pytest.mark.parametrize("name", ["plain", "mtp"])
def test_stocks_tokens_and_a_wrong_reuse_is_caught(engines, name):
    on, off, off_again = (engine.result() for engine in engines[name])
    assert off["mixed"] == off_again["mixed"], "stock does not repeat its own results"
    arms.assert_same_tokens_for_less_work(on, off)
    arms.assert_control_is_caught(on, off)
    assert on["async"] and on["graphs"] and {"launch", "inputs_graph", "sampling_graph"} < set(arms.sites(on))
    assert on["counters"]["vllm:prefix_cache_hits"] >= BLOCK
