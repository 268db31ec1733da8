"""The wrappers. They are imported with vLLM's kernels, so this module imports neither vLLM nor ours."""

from typing import Any

import torch

from radiance_hooks import fired
from radiance_hooks.hooks.fp8_gemm import HOOK
from radiance_hooks.toolkit.wrapping import Args, Kwargs, Wrapped, argument


def scaled_mm(wrapped: Wrapped, kernel: Any, args: Args, kwargs: Kwargs) -> Any:
    """vLLM has quantised the input by now, in ops that Inductor can fuse with what comes before."""
    gemm = getattr(kernel, "radiance_gemm", None)
    if gemm is None or kwargs["out_dtype"] != gemm.dtype:
        return wrapped(*args, **kwargs)
    if not (torch.compiler.is_compiling() or gemm.takes(kwargs["A"].shape[0])):
        return wrapped(*args, **kwargs)
    fired(HOOK)
    out = gemm(kwargs["A"], kwargs["As"], (kwargs["B"], kwargs["Bs"]), kwargs["bias"])
    return out.view(*kwargs["output_shape"])


def block_linear(wrapped: Wrapped, kernel: Any, args: Args, kwargs: Kwargs) -> Any:
    """vLLM's default for block FP8 quantises inside its GEMM, so the seam is the whole linear."""
    gemm = getattr(kernel, "radiance_gemm", None)
    if gemm is None:
        return wrapped(*args, **kwargs)
    layer, x = argument(args, kwargs, 0, "layer"), argument(args, kwargs, 1, "x")
    is_plain = isinstance(x, torch.Tensor)
    if is_plain and x.dtype != gemm.dtype:
        return wrapped(*args, **kwargs)
    if torch.compiler.is_compiling() or gemm.takes((x if is_plain else x.data).shape[:-1].numel()):
        fired(HOOK, site="block")
    elif is_plain:
        return wrapped(*args, **kwargs)
    return gemm.apply(layer, kernel, x, argument(args, kwargs, 2, "bias"))
