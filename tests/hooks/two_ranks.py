"""Loads a drafting model on two real tensor-parallel workers, and upsets the second: `two_ranks.py MODEL CASE...`.

vLLM is imported once, and each rank of each case is a fork. It prints what became of the ranks, as JSON.
"""

import contextlib
import importlib
import json
import multiprocessing
import os
import sys
import time
import traceback
from pathlib import Path

import torch
from hooks.decisions import load_cases
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models import registry
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.worker.worker_base import WorkerWrapperBase

import radiance_hooks
from radiance_hooks.testing.server import MTP, model_classes

PATIENCE = 120  # seconds, after which a rank counts as hanging
HOOKS = {"RADIANCE_HOOK_DRAFT_HEAD__COUNT": "200", "RADIANCE_HOOK_PREFILL_GRAPHS": "1"}


def fail(owner, name, after=0, kind=torch.OutOfMemoryError):
    """The function raises once it has been called so many times."""
    inner, calls = getattr(owner, name), iter(range(after))

    def failing(*args, **kwargs):
        if next(calls, None) is None:
            raise kind(f"{name} has no memory")
        return inner(*args, **kwargs)

    setattr(owner, name, failing)


def upset(case):
    from radiance_hooks.hooks.draft_head import head, plan
    from radiance_hooks.hooks.prefill_graphs import plan as graphs_plan

    if case == "fails_early":
        fail(head, "_deal")
        fail(graphs_plan, "_chunked_kernel", kind=radiance_hooks.KernelError)
    elif case == "declines":
        plan.why_off_on_this_card = graphs_plan.why_off_on_this_card = lambda hook: (
            "this rank has another card"
        )
    elif case == "fails_in_the_exchange":
        from radiance_hooks.toolkit import ranks

        fail(ranks, "all_reduce", after=1)
    elif case == "other_list":
        plan._listed = lambda *args: list(range(100))


@contextlib.contextmanager
def counting_collectives(calls):
    """Notes the kinds of collective that hooks and layers use."""
    from vllm.distributed import GroupCoordinator

    def counted(inner):
        return lambda *args, **kwargs: calls.append(inner.__name__) or inner(*args, **kwargs)

    places = [
        (owner, name)
        for owner in (torch.distributed, GroupCoordinator)
        for name in ("all_reduce", "all_gather")
    ]
    originals = [getattr(*place) for place in places]
    for place, inner in zip(places, originals, strict=True):
        setattr(*place, counted(inner))
    yield
    for place, inner in zip(places, originals, strict=True):
        setattr(*place, inner)


def further_sizes(config, rank):
    """A CPU captures nothing, so this only asks for the sizes. The ranks' times differ."""
    from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager

    from radiance_hooks.hooks.prefill_graphs import captures, seams, sizes

    manager = object.__new__(ModelCudaGraphManager)
    manager.vllm_config = config
    seams.capture(radiance_hooks.noop, manager, (None,), {})
    if getattr(config.compilation_config, "radiance_graphs", None) is None:
        return None
    sizes.measure_launch_time = lambda *args: 1000 + 300 * rank
    return captures.FurtherGraphs(sizes.GpuTime(0, 1 + rank), most=4096)._choose(config, None, 512)


@torch.inference_mode()
def drafts_and_expected(runner, listed):
    hidden = torch.randn(
        3, runner.model_config.get_hidden_size(), generator=torch.Generator().manual_seed(0)
    ).bfloat16()
    logits = runner.model.compute_logits(hidden)
    if listed is not None:
        logits[:, [token for token in range(logits.shape[1]) if token not in listed]] = -torch.inf
    return runner.speculator.model.compute_logits(hidden).argmax(1).tolist(), logits.argmax(1).tolist()


def reload_error(worker, rank):
    if rank:
        fail(worker.model_runner, "reload_weights")
    try:
        worker.reload_weights()
    except RuntimeError as error:
        return str(error)
    return None


def serve(arguments, case, rank, stem):
    config = EngineArgs.from_cli_args(arguments).create_engine_config()
    worker, found = WorkerWrapperBase(rpc_rank=0, global_rank=rank), {"collectives at load": []}
    place = {"local_rank": rank, "rank": rank, "distributed_init_method": f"file://{stem}.store"}
    worker.init_worker([{"vllm_config": config, "is_driver_worker": not rank, **place}])
    worker.init_device()
    from radiance_hooks.hooks.draft_head import head, seams

    head._EXCHANGE = 32  # so that the rows travel in several parts
    if rank:
        upset(case)
    with set_current_vllm_config(config):
        with counting_collectives(found["collectives at load"]):
            worker.load_model()
        for _ in range(2):  # as vLLM may
            worker.get_kv_cache_layer_configs()
        found["sizes"] = further_sizes(config, rank)
        ours = seams.head_of(worker)
        found["head"] = ours and ours.mode
        found["drafts"], found["expected"] = drafts_and_expected(worker.model_runner, ours and ours.listed)
        if ours:
            worker.reload_weights()
            found["reload"] = reload_error(worker, rank)
    return found | {name: [it.state, it.reason, it.calls] for name, it in radiance_hooks.status().items()}


def run(arguments, case, rank, stem):
    os.environ.update(HOOKS, RADIANCE_LOG=f"{stem}.jsonl")
    radiance_hooks.install()
    try:
        result = serve(arguments, case, rank, stem)
    except Exception:
        result = {"error": traceback.format_exc()}
    Path(f"{stem}.{rank}.json").write_text(json.dumps(result))


def main(model, *cases):
    registry._run_in_subprocess = lambda inspect: inspect()
    for module in load_cases.PRELOADED:
        importlib.import_module(module)
    flags = [flag for flag in load_cases.SMALL if flag != "--skip-tokenizer-init"]
    flags += "--model", model, "--enforce-eager", "-tp", "2", *MTP, *model_classes("nvidia")
    arguments, results = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(flags), {}
    for case in cases:
        stem, deadline = Path(model).with_name(case), time.monotonic() + PATIENCE
        fork = multiprocessing.get_context("fork").Process
        children = [fork(target=run, args=(arguments, case, rank, stem)) for rank in range(2)]
        for child in children:
            child.start()
        for child in children:
            child.join(max(deadline - time.monotonic(), 0))
            child.kill()
        files = [Path(f"{stem}.{rank}.json") for rank in range(2)]
        results[case] = [
            json.loads(file.read_text()) if file.exists() else {"error": "it hangs"} for file in files
        ]
    print("\n" + json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
