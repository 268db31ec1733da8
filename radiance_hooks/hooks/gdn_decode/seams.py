"""The wrapper. vLLM imports its target early, so this module imports neither vLLM nor the kernels."""

from typing import Any

from radiance_hooks.toolkit.wrapping import Args, Kwargs, Wrapped


def core(wrapped: Wrapped, gdn: Any, args: Args, kwargs: Kwargs) -> None:
    site = getattr(gdn, "radiance_decoder", None)
    if site is None or not site.run(gdn, *args, **kwargs):
        wrapped(*args, **kwargs)
