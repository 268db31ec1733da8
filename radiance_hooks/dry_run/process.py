"""Starts the dry run in a process of its own, since it leaves torch and vLLM unfit for anything else."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from radiance_hooks import boot
from radiance_hooks.dry_run.cards import Card
from radiance_hooks.engine import references

# The first four variables apply only to a real server. The others would override the simulated card.
_LEFT_OUT = (
    *("RADIANCE_REQUIRE", "RADIANCE_STRICT", "RADIANCE_LOG", "RADIANCE_RUN_ID"),
    *("RADIANCE_CPU_PLATFORM", "TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"),
)
_CACHES = ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE")


class DryRunError(Exception):
    """vLLM refused the model or the arguments, or the dry run broke down."""


def predict(
    model: str, card: Card, arguments: Sequence[str], scratch: Path, *, verbose: bool, advises: bool
) -> dict[str, Any]:
    """Everything is written to the folder `scratch`. With `verbose`, vLLM's output goes to our stderr."""
    job, result, log = scratch / "job.json", scratch / "result.json", scratch / "output.txt"
    asked = {"model": model, "card": dataclasses.asdict(card), "arguments": [*arguments], "advises": advises}
    job.write_text(json.dumps(asked))
    with (
        log.open("wb") as output,
        subprocess.Popen(
            [sys.executable, "-P", "-m", "radiance_hooks.dry_run", job, result],
            env=environment(scratch),
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr if verbose else output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that its forks can be ended with it
        ) as running,
    ):
        try:
            running.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(running.pid, signal.SIGKILL)
    if not result.exists():
        last = log.read_text(errors="replace").strip().rpartition("\n")[2]
        raise DryRunError(f"the dry run ended with the status {running.returncode}. {last}".strip())
    found = json.loads(result.read_text())
    if "error" in found:
        raise DryRunError(found["error"])
    return found


def environment(scratch: Path) -> dict[str, str]:
    """The user's environment, without access to a real card or to the caches that a real server reads."""
    given = {name: value for name, value in os.environ.items() if name not in _LEFT_OUT}
    # vLLM's extensions link to the driver. An empty library of torch's takes its name, and hides a real one.
    torch = references.find_spec("torch")
    if torch is None or torch.origin is None or references.find_spec("vllm") is None:
        raise DryRunError("it needs vLLM, which is not installed")
    (scratch / "libcuda.so.1").symlink_to(Path(torch.origin).parent / "lib" / "libtorch_global_deps.so")
    return (
        given
        | {"PYTHONPATH": boot.shim_first(given.get("PYTHONPATH", ""))}
        | {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(scratch), given.get("LD_LIBRARY_PATH")]))}
        | {name: str(scratch / name.lower()) for name in _CACHES}
        | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1"}
    )
