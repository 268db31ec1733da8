"""The wrapper. It is imported with vLLM's kernels, so it imports the rest only when a model has MXFP4 layers."""

from typing import Any

from radiance_hooks.toolkit.wrapping import Args, Kwargs, Wrapped


def select_kernel(wrapped: Wrapped, instance: None, args: Args, kwargs: Kwargs) -> Any:
    stock = wrapped(*args, **kwargs)
    try:
        from radiance_hooks.hooks.mxfp4_w4a8 import linear, policy
    except ImportError:  # the post-load step meets the same error, and reports it
        return stock
    if reason := policy.objection(stock):
        stock.radiance_reason = reason  # the post-load step reports it
        return stock
    return linear.W4A8Linear(stock)
