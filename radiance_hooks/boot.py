"""The two ways in: the sitecustomize shim and vLLM's plugin entry point. Runs at start-up: import little."""

import os
import sys

from radiance_hooks.engine import finder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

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
    stay_first(folder)
    kernels = os.path.join(os.path.dirname(_PACKAGE), "kernels")
    if kernels not in sys.path and os.path.isdir(os.path.join(kernels, "radiance_kernels")):
        sys.path.insert(0, kernels)  # a checkout that is not installed
    if finder.installed() is None:
        _follow_launchers(folder)
    watcher = finder.install(_start)
    if watcher.read_environment() and not watcher.is_off():
        _runtime().start_early()


def stay_first(folder: str, restore: bool = False) -> bool:
    """If the shim's `folder` is on `PYTHONPATH`, put it at the head: Python runs only the first sitecustomize.

    With `restore`, put it there even if it is gone. Returns whether it is there now.
    """
    path = _led_by(folder, os.environ.get("PYTHONPATH", ""), restore)
    if path is not None:
        os.environ["PYTHONPATH"] = path
    return path is not None


def _led_by(folder: str, path: str, restore: bool = False) -> str | None:
    entries = path.split(os.pathsep) if path else []
    others = [entry for entry in entries if not entry or os.path.abspath(entry) != folder]
    return os.pathsep.join([folder, *others]) if restore or others != entries else None


def vllm_plugin() -> None:
    """Entry point in `vllm.general_plugins`: starts the hooks if asked to, and picks up late variables."""
    asked = sorted(
        name
        for name, value in os.environ.items()
        if value and name.startswith("RADIANCE_") and name != "RADIANCE_CPU_PLATFORM"
    )
    entries = [
        os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry
    ]
    shim = next(filter(_holds_a_shim, entries), None)
    if shim is not None:
        stay_first(shim)
    if asked or shim or finder.installed():
        _runtime().from_plugin(asked, shim)


def _start(importing: str | None) -> object:
    return None if _is_loading_the_engine() else _runtime().start(importing)


def _runtime() -> "ModuleType":
    # The API comes along, so that a hook's first report needs no import in the middle of the model's work.
    from radiance_hooks.engine import api, runtime  # noqa: F401

    return runtime


def _is_loading_the_engine() -> bool:
    """Whether this thread is inside the import of one of our modules. Once started, the engine catches up."""
    if hasattr(sys.modules.get("radiance_hooks.engine.runtime"), "start"):
        return False
    frame = sys._getframe().f_back
    while frame is not None:
        if (
            frame.f_code.co_name == "<module>"
            and frame.f_globals.get("__package__") == "radiance_hooks.engine"
        ):
            return True
        frame = frame.f_back
    return False


def _holds_a_shim(folder: str) -> bool:
    """It may belong to another copy of this package."""
    neighbour = {"sitecustomize": "radiance_hooks/boot.py", "_sitecustomize": "boot.py"}.get(
        os.path.basename(folder)
    )
    return neighbour is not None and os.path.isfile(os.path.join(os.path.dirname(folder), neighbour))


def _follow_launchers(folder: str) -> None:
    """A launcher such as opentelemetry-instrument puts its own sitecustomize first, and then calls `os.execl`."""
    real_execv, real_execve = os.execv, os.execve

    def execv(path: str, argv: list[str], /) -> None:
        stay_first(folder)
        real_execv(path, argv)

    def execve(path: str, argv: list[str], env: dict[str, str]) -> None:
        given = env.get("PYTHONPATH")
        first = _led_by(folder, given) if isinstance(given, str) else None
        real_execve(path, argv, env if first is None else {**env, "PYTHONPATH": first})

    if real_execve in os.supports_fd:
        os.supports_fd.add(execve)
    os.execv, os.execve = execv, execve  # type: ignore[assignment]
