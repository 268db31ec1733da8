"""The two ways in: the sitecustomize shim and vLLM's plugin entry point. Runs at start-up: import little."""

import os
import sys

from radiance_hooks.engine import finder

_PACKAGE = os.path.dirname(os.path.abspath(__file__))


def shim_folder() -> str:
    """The folder to put on `PYTHONPATH`."""
    packaged = os.path.join(_PACKAGE, "_sitecustomize")
    return packaged if os.path.isdir(packaged) else os.path.join(os.path.dirname(_PACKAGE), "sitecustomize")


def shim_first(path: str) -> str:
    """A `PYTHONPATH` with the shim's folder at its head, and nowhere else."""
    shim = shim_folder()
    return os.pathsep.join([shim, *(entry for entry in path.split(os.pathsep) if entry not in ("", shim))])


def from_shim(folder: str) -> None:
    """Install the finder, and make sure that children started in another directory do so too."""
    if entries := os.environ.get("PYTHONPATH"):
        os.environ["PYTHONPATH"] = os.pathsep.join(
            folder if os.path.abspath(entry) == folder else entry for entry in entries.split(os.pathsep)
        )
    kernels = os.path.join(os.path.dirname(_PACKAGE), "kernels")
    if kernels not in sys.path and os.path.isdir(os.path.join(kernels, "radiance_kernels")):
        sys.path.insert(0, kernels)  # a checkout that is not installed
    finder.install()


def vllm_plugin() -> None:
    """Entry point in `vllm.general_plugins`: starts the hooks if asked to, and picks up late variables."""
    asked = sorted(
        name
        for name, value in os.environ.items()
        if value and name.startswith("RADIANCE_") and name != "RADIANCE_CPU_PLATFORM"
    )
    if asked or finder.installed():
        from radiance_hooks.engine import runtime

        runtime.from_plugin(asked)
