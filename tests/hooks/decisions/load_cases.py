"""Loads many checkpoints on a real vLLM worker: `load_cases.py CASES.json`.

Importing vLLM is slow, so this process imports it once and forks for each case. No case sees what another has
cached. Each case's events and its result go to files beside CASES.json, named by its number.
"""

import contextlib
import gc
import importlib
import json
import multiprocessing
import os
import sys
import traceback
from pathlib import Path

from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.models import registry
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.worker.worker_base import WorkerWrapperBase

import radiance_hooks

SMALL = ["--max-model-len=64", "--max-num-seqs=2", "--max-num-batched-tokens=64", "--skip-tokenizer-init"]
SMALL += ["--gpu-memory-utilization=0.02"]
PRELOADED = (
    "radiance_hooks.testing.cpu.worker",
    "ray",
    "vllm.distributed.elastic_ep.elastic_execute",
    "vllm.plugins.lora_resolvers.hf_hub_resolver",
    "vllm.v1.attention.backends.triton_attn",
    "vllm.model_executor.models.qwen3_5_mtp",
    "vllm.models.qwen3_5.nvidia.mtp",
    "vllm.v1.worker.cpu.model_runner",
)


def start(parser, case, stem):
    """A worker that has loaded the case's model."""
    config = EngineArgs.from_cli_args(parser.parse_args([*SMALL, *case["arguments"]])).create_engine_config()
    worker = WorkerWrapperBase(rpc_rank=0)
    place = {"local_rank": 0, "rank": 0, "distributed_init_method": f"file://{stem}.store"}
    worker.init_worker([{"vllm_config": config, "is_driver_worker": True, **place}])
    worker.init_device()
    with set_current_vllm_config(config):
        worker.load_model()
    return worker


def load(parser, case, stem):
    """Returns how often each hook's sites fire in one forward pass, if the case asks for one."""
    worker = start(parser, case, stem)
    with set_current_vllm_config(worker.vllm_config):
        if case["forward"]:
            for module in worker.get_model().modules():
                if hasattr(module, "_prefill_kernels_warmed_up"):
                    module._prefill_kernels_warmed_up = True  # vLLM's autotuning is slow in the interpreter
            worker.model_runner._dummy_run(2, is_profile=True, skip_attn=True)
            return {name: status.calls for name, status in radiance_hooks.status().items()}
    return None


def run(job, parser, case, stem):
    os.environ.update(case["environment"], RADIANCE_LOG=f"{stem}.jsonl")
    radiance_hooks.install()
    importlib.import_module("radiance_hooks.testing.cpu.linears").register()  # it reads the environment
    try:
        result = {"calls": job(parser, case, stem)}
    except Exception as error:
        result = {"exception": type(error).__name__, "error": traceback.format_exc()}
    stem.with_suffix(".json").write_text(json.dumps(result))


def main(file, job=load):
    registry._run_in_subprocess = lambda inspect: inspect()  # or each architecture imports vLLM again
    for module in PRELOADED:
        with contextlib.suppress(ModuleNotFoundError):  # older releases lack some
            importlib.import_module(module)
    get_quantization_config("fp8")  # it imports every method
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    gc.freeze()  # vLLM collects garbage several times in each load
    for number, case in enumerate(json.loads(file.read_text())):
        child = multiprocessing.get_context("fork").Process(
            target=run, args=(job, parser, case, file.with_name(str(number)))
        )
        child.start()
        child.join()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
