"""Keeps the import paths of release 0.1 working, such as `radiance_kernels.mxfp4`."""

import sys

_NOW_IN = {
    "common": ("arithmetic", "checks", "launch", "registry", "support", "tiling"),
    "draft": ("candidates", "coarse_copy", "coarse_pass", "exact_pass"),
    "gemm": ("fp8", "mxfp4"),
    "loading": ("csf", "nvfp4"),
    "moe": ("expert_count",),
    "producers": (
        *("add_rms", "chunks", "gate_mul", "gdn_norm", "silu_mul"),
        *("quantise", "quantise_nvfp4", "quantise_static"),
    ),
}


def alias() -> None:
    """Give each module its earlier name too. The package has imported all of them by now."""
    package = sys.modules["radiance_kernels"]
    for folder, names in _NOW_IN.items():
        prefix = f"radiance_kernels.{folder}."
        for path, module in list(sys.modules.items()):
            if path.startswith(prefix) and path.split(".")[2] in names:
                sys.modules[f"radiance_kernels.{path.removeprefix(prefix)}"] = module
        for name in names:
            setattr(package, name, sys.modules[prefix + name])
