"""Compiles kernels for cards that this machine lacks.

It changes Triton for good and needs the interpreter off, so call it in a child process: see `run_script`.
"""

import sys

TARGETS = {"sm_90": ("cuda", 90, 32), "sm_120": ("cuda", 120, 32), "gfx1201": ("hip", "gfx1201", 32)}


def compile_instead_of_launching(target, pdl=1):
    """Make every launch compile for `target` and stop there. Returns the list that collects the binaries."""
    import triton
    from triton.backends.compiler import GPUTarget

    from radiance_kernels.common import launch

    class Driver:
        def get_current_device(self):
            return target

        def get_current_stream(self, device):
            return 0

        def get_current_target(self):
            return GPUTarget(*TARGETS[target])

    binaries = []

    def compile_only(kernel, grid):
        return lambda *args, **options: binaries.append(kernel.warmup(*args, grid=grid, **options))

    nvidia = target.startswith("sm_")
    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.__getitem__ = compile_only
    for name, module in list(sys.modules.items()):
        if name.startswith("radiance_kernels.") and hasattr(module, "target_of"):
            module.target_of = lambda device: launch.Target(ptx=nvidia, pdl=pdl * nvidia)
    return binaries
