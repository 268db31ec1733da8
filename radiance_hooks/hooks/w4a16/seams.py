"""The wrappers. They are imported with vLLM's quantisation methods, and import the rest only when they run."""

from typing import Any

from radiance_hooks.toolkit.wrapping import Args, Kwargs, Wrapped, argument


def process_weights(wrapped: Wrapped, method: Any, args: Args, kwargs: Kwargs) -> Any:
    """The seam is the method and not its kernel, because the method merges NVFP4's global scales first."""
    try:
        from radiance_hooks.hooks.w4a16.linear import take_over
    except ImportError:  # the post-load step meets the same error, and reports it
        return wrapped(*args, **kwargs)
    take_over(argument(args, kwargs, 0, "layer"))
    return wrapped(*args, **kwargs)


def process_experts(wrapped: Wrapped, method: Any, args: Args, kwargs: Kwargs) -> Any:
    """Where we take the experts, vLLM's back end never sees them."""
    try:
        from radiance_hooks.hooks.w4a16.experts import take_over
    except ImportError:
        return wrapped(*args, **kwargs)
    return (
        None if take_over(method, argument(args, kwargs, 0, "layer"), wrapped) else wrapped(*args, **kwargs)
    )
