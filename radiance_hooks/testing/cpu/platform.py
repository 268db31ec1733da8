"""The platform class. Every vLLM process imports it; only workers import the rest of this package."""

import gc
import os
import time
from typing import Any

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import PlatformEnum

gc.set_threshold(100_000)  # by default, collections take a quarter of the time that importing vLLM does
# The engine and its workers wait for each other in loops that only yield, which takes a core from the one that works.
os.sched_yield = lambda: time.sleep(0.005)


class InterpreterPlatform(CpuPlatform):
    # Not "CPU", so that layers take their Triton paths and not C++ ones that the CUDA wheel lacks.
    _enum = PlatformEnum.OOT
    # Helpers such as the sampler's run eagerly. Compiling them would take longer than a test server runs.
    simple_compile_backend = "eager"

    @classmethod
    def get_compile_backend(cls) -> str:
        return "inductor"

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel's compiled ops need a CUDA driver."""

    @classmethod
    def get_attn_backend_cls(cls, *args: Any, **kwargs: Any) -> str:
        return "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        if os.environ.get("TRITON_INTERPRET") != "1" or os.environ.get("CUDA_VISIBLE_DEVICES") != "":
            raise RuntimeError(
                "RADIANCE_CPU_PLATFORM needs TRITON_INTERPRET=1 and an empty CUDA_VISIBLE_DEVICES: "
                "start vLLM with the variables of radiance_hooks.testing.cpu_environment()"
            )
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "radiance_hooks.testing.cpu.worker.InterpreterWorker"
        vllm_config.scheduler_config.async_scheduling = False
        vllm_config.kernel_config.enable_jit_warmup = False
        vllm_config.compilation_config.compile_sizes = vllm_config.compilation_config.compile_sizes or []
        # Block FP8 switches on two passes that need compiled ops.
        passes = vllm_config.compilation_config.pass_config
        passes.fuse_norm_quant = passes.fuse_act_quant = False

    # Ray takes "NPU" from RAY_OVERRIDE_RESOURCES. For some other keys it asks a cloud's metadata service.
    ray_device_key = "NPU"
