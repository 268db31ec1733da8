"""Runs inside the server's worker."""

import sys

import psutil
import torch
import triton


def holdings(worker: object) -> dict[str, int]:
    """Bytes of each kind of memory, and how many variants of our kernels this process has compiled or loaded."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("radiance_kernels")]
    kernels = {
        id(x): x for module in modules for x in vars(module).values() if isinstance(x, triton.JITFunction)
    }
    return {
        "variants": sum(
            len(cache[0]) for kernel in kernels.values() for cache in kernel.device_caches.values()
        ),
        "allocated": torch.cuda.memory_allocated(),
        "reserved": torch.cuda.memory_reserved(),
        "host": psutil.Process().memory_info().rss,
    }
