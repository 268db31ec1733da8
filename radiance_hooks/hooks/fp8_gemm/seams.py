"""The wrapper. It is imported with vLLM's kernels, so it imports neither vLLM nor ours."""

from typing import Any

from radiance_hooks.toolkit.wrapping import Args, Kwargs, Wrapped


def scaled_mm(wrapped: Wrapped, kernel: Any, args: Args, kwargs: Kwargs) -> Any:
    site = getattr(kernel, "radiance_few_tokens", None)
    if site is None or not site.takes(kwargs["A"]):
        return wrapped(*args, **kwargs)
    out = site.multiply(*(kwargs[name] for name in ("A", "As", "B", "Bs", "bias", "out_dtype")))
    return out.view(*kwargs["output_shape"])
