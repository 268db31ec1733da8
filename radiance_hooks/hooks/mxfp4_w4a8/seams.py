"""The wrapper. It is imported with vLLM's kernels, so it imports the rest only when a model has MXFP4 layers."""

from typing import Any

from radiance_hooks.toolkit.wrapping import Args, Kwargs, Wrapped


def select_kernel(wrapped: Wrapped, instance: None, args: Args, kwargs: Kwargs) -> Any:
    kernel = wrapped(*args, **kwargs)
    try:
        from radiance_hooks.hooks.mxfp4_w4a8.linear import Mxfp4Repacker
        from radiance_hooks.toolkit import obstacles
    except ImportError:  # the post-load step meets the same error, and reports it
        return kernel
    Mxfp4Repacker(kernel, obstacles.context_before_loading())
    return kernel
