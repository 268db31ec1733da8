"""The worker class. Importing it turns the process into one that can run GPU code paths on a CPU."""

import contextlib
import gc
from typing import Any

import torch

from vllm.v1.worker.cpu_worker import CPUWorker  # isort: skip  # first: it stubs CUDA streams and events
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.v1.worker.cpu import buffer_utils

from radiance_hooks import noop
from radiance_hooks.testing import interpreter
from radiance_hooks.testing.cpu import all_reduce, drafters, exchange, four_bit, linears, moe


class InterpreterWorker(CPUWorker):
    def _maybe_get_memory_pool_context(self, tag: str) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def compile_or_warm_up_model(self) -> Any:
        """A GPU worker always runs the model before it reports ready. The CPU worker may not."""
        is_v2 = getattr(self, "use_v2_model_runner", True)  # the V1 runner skips attention unasked
        self.model_runner._dummy_run(2, is_profile=True, **({"skip_attn": True} if is_v2 else {}))
        return super().compile_or_warm_up_model()


interpreter.install()
linears.register()
moe.install()
four_bit.install()
drafters.install()
all_reduce.install()
exchange.install()
for owner, name, stand_in in (
    (torch.ops._C, "init_cpu_memory_env", noop),  # NUMA binding
    (torch.accelerator, "empty_host_cache", noop),
    (torch.cuda, "get_device_capability", lambda device=None: (9, 0)),  # only picks a tile size
    (buffer_utils, "is_uva_available", lambda: True),
    (torch.Tensor, "is_xpu", property(lambda self: True)),  # launchers insist on `is_cuda or is_xpu`
    (FixFunctionalizationPass, "__call__", noop),  # only removes copies around the absent compiled ops
):
    setattr(owner, name, stand_in)
gc.freeze()  # vLLM collects garbage several times in each load
