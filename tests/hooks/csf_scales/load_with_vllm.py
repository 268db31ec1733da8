"""Load checkpoints through vLLM's real loaders, many in one process: `load_with_vllm.py CASES.json`.

Each case builds the model and loads its weights, short of vLLM's repacking for a kernel. Its result, a digest
of every parameter or an error, and the hooks' events, goes to RESULTS.json beside the cases.
"""

import hashlib
import json
import os
import sys
import traceback
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

import radiance_hooks
from radiance_hooks.formats.checkpoint.memory import Budget

GPU = current_platform.is_cuda()


def allow_on_the_cpu():
    """Lift the device checks of vLLM's NVFP4 emulation, and point fastsafetensors at host memory."""
    from fastsafetensors import parallel_loader
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

    import radiance_hooks.testing.cpu.worker  # noqa: F401

    TritonExperts._supports_current_device = staticmethod(lambda: True)
    real = parallel_loader.ParallelLoader
    parallel_loader.ParallelLoader = lambda **options: real(**options | {"device": "cpu", "nogds": True})


def digest(tensor):
    return hashlib.sha256(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()).hexdigest()


def load(case, store):
    config = EngineArgs(
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=128,
        use_tqdm_on_load=False,
        **case["arguments"],
    ).create_engine_config()
    if not GPU and getattr(config, "engram_config", None) and not case.get("pinned"):
        config.engram_config.cpu_offload = False  # pinned memory needs a card
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        if not torch.distributed.is_initialized():
            init_distributed_environment(1, 0, f"file://{store}", 0, "nccl" if GPU else "gloo")
            ensure_model_parallel_initialized(1, 1)
        loader = get_model_loader(config.load_config)
        if case.get("whole"):
            loader.load_model(config, config.model_config)
            return {}
        with torch.device("cuda" if GPU else "cpu"):
            model = initialize_model(config)
        for parameter in model.parameters():
            parameter.data.view(-1).view(torch.uint8).zero_()
        if unused := case.get("unused"):
            model.is_unused_checkpoint_weight = lambda name: unused in name
        with mock.patch.object(type(current_platform), "current_device", lambda _: 0, create=True):
            loader.load_weights(model, config.model_config)  # fastsafetensors asks for the card's number
    result = {"parameters": {name: digest(parameter) for name, parameter in model.named_parameters()}}
    for name, module in model.named_modules():
        if name.endswith(".ngram_embedding") and not GPU:
            result["lookup"] = digest(
                module.quant_method.embedding(module, torch.arange(module.org_vocab_size))
            )
    return result


def is_news(event):
    """A failure, or something that a hook said itself, as opposed to the engine about a patch."""
    return event["event"] == "hook.failed" or (event["event"] != "hook.summary" and "target" not in event)


def run(case, log, store):
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, case.get("env", {}), RADIANCE_LOG=str(log)))
        if "memory" in case:
            budgets = [Budget("the test's limit", case["memory"], case["memory"])]
            stack.enter_context(
                mock.patch("radiance_hooks.hooks.ple_table.storage.host_budgets", lambda: budgets)
            )
        if case.get("hooks", True):
            radiance_hooks.install()
            stack.callback(radiance_hooks.uninstall)
        try:
            result = load(case, store)
        except Exception as error:
            result = {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
    events = map(json.loads, log.read_text().splitlines() if log.exists() else [])
    return result | {"events": [event for event in events if is_news(event)]}


def main(cases_file):
    registry._run_in_subprocess = lambda inspect: (
        inspect()
    )  # saves importing vLLM again for each architecture
    if not GPU:
        allow_on_the_cpu()
    folder, cases = cases_file.parent, json.loads(cases_file.read_text())
    results = {name: run(case, folder / f"{name}.jsonl", folder / "store") for name, case in cases.items()}
    (folder / "RESULTS.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
