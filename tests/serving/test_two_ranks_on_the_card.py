"""Two ranks on one card, with real kernels, CUDA graphs and NCCL. Each claims to be a host of its own.

That shows results, and nothing about speed. The ranks run this file, and the reference is stock vLLM on one rank.
"""

import functools
import json
import os
import socket
import subprocess
import sys

import pytest

from radiance_hooks import boot
from radiance_hooks.engine import records
from radiance_hooks.testing import private_environment
from radiance_hooks.testing.server import PROMPTS

pytestmark = [pytest.mark.gpu, pytest.mark.server]
APART = {
    **{f"NCCL_{route}_DISABLE": "1" for route in ("P2P", "SHM", "IB")},
    **{"NCCL_NVLS_ENABLE": "0", "NCCL_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "LOCAL_RANK": "0"},
    **{"VLLM_ALLREDUCE_USE_SYMM_MEM": "0", "VLLM_ALLREDUCE_USE_FLASHINFER": "0", "WORLD_SIZE": "2"},
}
TENSOR, DATA, EXPERTS = (
    {"tensor_parallel_size": 2},
    {"data_parallel_size": 2},
    {"enable_expert_parallel": True},
)
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
STEPS = 16


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("qwen_fp8", family="qwen3_5_moe", quantise_experts=True)


@pytest.fixture(scope="module")
def scores_of(model, tmp_path_factory, pytestconfig):
    """Runs a process for each set of variables. Returns each one's scores, and the log of the hooks."""

    def run(options, *variables):
        folder, base = tmp_path_factory.mktemp("ranks"), private_environment()
        path = [boot.shim_folder(), *map(str, pytestconfig.getini("pythonpath")), base.get("PYTHONPATH", "")]
        base |= {"PYTHONPATH": os.pathsep.join(path), "RADIANCE_LOG": str(folder / "events.jsonl")}
        base |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "RADIANCE_RACE": "0"}
        children = []
        try:
            for rank, own in enumerate(variables):
                command = sys.executable, __file__, model, json.dumps(options), folder / f"{rank}.json"
                with (folder / f"{rank}.log").open("wb") as log:
                    children.append(subprocess.Popen(command, env=base | own, stdout=log, stderr=log))
            for rank, child in enumerate(children):
                assert child.wait(600) == 0, (folder / f"{rank}.log").read_text()[-4000:]
        finally:
            for child in children:
                child.kill()
        scores = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(len(variables))]
        return scores, folder / "events.jsonl"

    return run


@pytest.fixture(scope="module")
def stock(scores_of):
    return functools.cache(lambda: scores_of({}, {"RADIANCE_HOOKS": "0"})[0][0])


@pytest.mark.parametrize("drafts", [{}, MTP], ids=["plain", "mtp"])
@pytest.mark.parametrize(
    "layout", [TENSOR, TENSOR | EXPERTS, DATA | EXPERTS], ids=["tensor", "experts", "data"]
)
def test_two_ranks_agree_with_stock(scores_of, stock, agree, layout, drafts):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = APART | {"MASTER_PORT": str(probe.getsockname()[1])}
    is_data = DATA.items() <= layout.items()
    shared |= {"RADIANCE_HOOK_PREFILL_GRAPHS": "1"} if is_data else {}
    options = layout | drafts | {"distributed_executor_backend": "external_launcher"}
    scores, log = scores_of(options, *(shared | {"RANK": rank, "NCCL_HOSTID": rank} for rank in "01"))

    def sites(hook):
        """Those that fired in both processes."""
        fired = records.select(log, "hook.fired", {"hook": hook})
        seen = {(event["site"], event["pid"]) for event in fired}
        return {site for site, _ in seen if sum(site == other for other, _ in seen) == 2}

    assert sites("moe_block") == ({"dispatched"} if is_data else {"norm", "experts"})
    assert "steady" in sites("lean_step") and "add_rms" in sites("fused_quant")
    if not is_data:
        assert layout != TENSOR or "after_all_reduce" in sites("fused_quant")
        assert ("verify_shards" if drafts else "sample_shards") in sites("fused_sampler")
    assert all(agree(of_rank, stock()) for of_rank in scores)


def score(model, options):
    import wrapt
    from vllm import LLM, SamplingParams

    from radiance_hooks import one_rank
    from radiance_hooks.bench.engine import scores_of
    from radiance_hooks.testing.cpu import all_reduce

    # FlashInfer's all-reduce needs two cards. The norms keep both of their routes, with NCCL behind them.
    wrapt.register_post_import_hook(one_rank.without_workspaces, one_rank.FLASHINFER_ALL_REDUCE)
    all_reduce.install()
    sizes = {"max_model_len": 512, "max_num_seqs": 4, "max_num_batched_tokens": 128}
    memory = {"kv_cache_memory_bytes": 2**28, "gpu_memory_utilization": 0.02}
    graphs = {"cudagraph_capture_sizes": [1, 3, 6, 32]}
    llm = LLM(model, seed=0, disable_custom_all_reduce=True, **sizes, **memory, **graphs, **options)

    def generate(prompts, steps=STEPS, **settings):
        return llm.generate(prompts, SamplingParams(max_tokens=steps, ignore_eos=True, **settings))

    # Under data parallelism the second rank finishes first, and is idle then.
    is_early = "data_parallel_size" in options and os.environ["RANK"] == "1"
    generate(list(PROMPTS), 4 if is_early else STEPS, top_k=20, presence_penalty=1.5, seed=3)
    return [scores_of(generate(text, temperature=0, logprobs=20, prompt_logprobs=0)[0]) for text in PROMPTS]


if __name__ == "__main__":
    from pathlib import Path

    Path(sys.argv[3]).write_text(json.dumps(score(sys.argv[1], json.loads(sys.argv[2]))))
