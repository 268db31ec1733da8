"""What a worker holds, for the soak. It is a worker extension and no hook, so that a stock server can have it too."""

import sys

import psutil
import torch
import triton

from radiance_hooks.bench import random_weights


def _flashinfer_scratch() -> int:
    """The part of the allocated memory that FlashInfer holds. It keeps every buffer that a step has outgrown."""
    if (utils := sys.modules.get("flashinfer.utils")) is None:
        return 0
    return sum(buffer.nbytes for buffer in (*utils._cache_buf.values(), *utils._cache_buf_retired))


class Extension(random_weights.Extension):
    """vLLM takes only one extension, so this one also brings the presets' load format."""

    def soak_holdings(self) -> dict[str, int]:
        """Bytes of each kind of memory, and how many variants of our kernels this process has compiled or loaded."""
        ours = [module for name, module in list(sys.modules.items()) if name.startswith("radiance_kernels")]
        kernels = {
            id(x): x for module in ours for x in vars(module).values() if isinstance(x, triton.JITFunction)
        }
        return {
            "variants": sum(
                len(cache[0]) for kernel in kernels.values() for cache in kernel.device_caches.values()
            ),
            "allocated": torch.cuda.memory_allocated(),
            "scratch": _flashinfer_scratch(),
            "reserved": torch.cuda.memory_reserved(),
            "host": psutil.Process().memory_info().rss,
        }
