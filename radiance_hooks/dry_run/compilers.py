"""Keeps vLLM's kernel libraries from compiling or downloading kernels, none of which would run."""

import errno
import os
import re
import sys
from pathlib import Path
from typing import Any

import wrapt

from radiance_hooks import noop

_COMPILER = re.compile(r"(.*-)?(nvcc|ptxas|hipcc|ninja|cc|c\+\+|gcc|g\+\+|clang|clang\+\+)(-[\d.]+)?")


class _IdleModule:
    """Stands for a compiled library, whose functions all do nothing."""

    def __getattr__(self, name: str) -> Any:
        return noop


def switch_off() -> None:
    """For the rest of this process. Call it before vLLM is imported."""
    sys.addaudithook(_hide_compilers)
    os.environ["FLASHINFER_NO_DOWNLOAD"] = "1"
    os.environ["TRITON_PTXAS_BLACKWELL_PATH"] = os.devnull  # or importing FlashInfer tries a ptxas out

    @wrapt.when_imported("flashinfer.jit.core")
    def idle(module: Any) -> None:
        module.JitSpec.build_and_load = lambda self, *args, **kwargs: _IdleModule()

    @wrapt.when_imported("vllm.utils.flashinfer")
    def assume_downloads_work(module: Any) -> None:
        """Otherwise vLLM would test its connection to NVIDIA's kernel server."""
        module.has_nvidia_artifactory = lambda: True


def _hide_compilers(event: str, details: tuple[Any, ...]) -> None:
    """A library that only asks a compiler for its version goes on without the answer."""
    if event == "subprocess.Popen" and _COMPILER.fullmatch(Path(os.fsdecode(details[0])).name):
        raise FileNotFoundError(errno.ENOENT, "a dry run starts no compiler", details[0])
