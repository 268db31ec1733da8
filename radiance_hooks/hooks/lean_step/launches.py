"""A shorter way from `kernel[grid](...)` to the driver, for the model runner's own Triton kernels.

Triton's own binder still works out each call's specialisation, and Triton's own route compiles and launches it the
first time. Later calls go straight to that compiled kernel's launcher.
"""

import contextlib
from typing import Any

from triton import JITFunction, knobs
from triton.runtime import driver

import radiance_hooks
from radiance_hooks import binding
from radiance_hooks.hooks.lean_step import HOOK


def runners_kernels() -> list[Any]:
    kernels = [binding.find(name) for name in binding.group("runner_kernels")]
    with contextlib.suppress(ImportError):  # `fused_sampler` reports that
        from radiance_kernels import sampling

        kernels += sampling.KERNELS
    return kernels


def shorten_runners_kernels() -> None:
    kernels = [kernel for kernel in runners_kernels() if type(kernel) is JITFunction]
    if not kernels:
        radiance_hooks.skipped(HOOK, "Triton's interpreter launches the runner's kernels", partly=True)
    for kernel in kernels:
        if "run" not in vars(kernel):
            kernel.run = DirectRun(kernel)


class DirectRun:
    """Stands in for `run` on one kernel object, so that Triton's classes stay as they are."""

    reported = False

    def __init__(self, kernel: Any) -> None:
        self._kernel, self._tritons_run = kernel, kernel.run
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if warmup or callable(grid) or self._kernel.pre_run_hooks or _is_watched():
            return self._tritons_run(*args, grid=grid, warmup=warmup, **kwargs)
        active = driver.active
        device = active.get_current_device()
        binder = self._kernel.device_caches[device][-1]
        bound, specialisation, options = binder(*args, **kwargs)
        key = (device, *specialisation, *options.items())
        if (compiled := self._compiled.get(key)) is None:
            compiled = self._compiled[key] = self._tritons_run(*args, grid=grid, warmup=False, **kwargs)
            return compiled
        x, y, z = (*grid, 1, 1)[:3]
        stream = active.get_current_stream(device)
        no_hooks = None, None, None  # what the launch hooks are told, and the two hooks
        compiled.run(x, y, z, stream, compiled.function, compiled.packed_metadata, *no_hooks, *bound.values())
        if not DirectRun.reported:
            DirectRun.reported = True
            radiance_hooks.fired(HOOK, site="launch")
        return compiled


def _is_watched() -> bool:
    """Whether a profiler or a debugger has asked Triton for launch hooks, or for other code."""
    runtime = knobs.runtime
    enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook  # a chain, a function or None
    return bool(
        getattr(enter, "calls", enter)
        or getattr(leave, "calls", leave)
        or runtime.debug
        or runtime.add_stages_inspection_hook
        or knobs.compilation.instrumentation_mode
    )
