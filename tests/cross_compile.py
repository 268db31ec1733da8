"""Compiles kernels for cards that this machine lacks.

It changes Triton for good and needs the interpreter off, so call it in a child process: see `run_script`.
"""

import re
import subprocess
import sys
import tempfile

CARDS = {f"sm_{number}": ("cuda", number, 32) for number in (80, 86, 89, 90, 100, 120)}
CARDS["gfx1201"] = "hip", "gfx1201", 32
SHARED_BYTES = dict(zip(CARDS, (kib << 10 for kib in (163, 99, 99, 227, 227, 99, 64)), strict=True))
TARGETS = "sm_90", "sm_120", "gfx1201"  # for most tests
WITHOUT_FP8 = "sm_80", "sm_86"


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
            return GPUTarget(*CARDS[target])

    binaries = []

    def compile_only(kernel, grid):
        return lambda *args, **options: binaries.append(kernel.warmup(*args, grid=grid, **options))

    nvidia = target.startswith("sm_")
    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.__getitem__ = compile_only
    for name, module in list(sys.modules.items()):
        if name.startswith("radiance_kernels.") and hasattr(module, "target_of"):
            module.target_of = lambda device: launch.Target(
                ptx=nvidia, pdl=pdl * (nvidia and CARDS[target][1] >= 90)
            )
    return binaries


def inner_loop(binary):
    """The instructions of the first loop with a product on the tensor cores, in NVIDIA's machine code."""
    import triton

    if "cubin" not in binary.asm:
        return []
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        listing = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name], text=True, stderr=subprocess.DEVNULL
        )
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+\s+)?(\w+)(.*?);", listing)
    for end, name, rest in lines:
        if name == "BRA" and (start := int(rest.rpartition("0x")[2].split()[0], 16)) < int(end, 16):
            loop = [name for at, name, _ in lines if start <= int(at, 16) <= int(end, 16)]
            if any("MMA" in name for name in loop):
                return loop
    return []
