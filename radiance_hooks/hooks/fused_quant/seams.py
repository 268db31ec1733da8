"""The wrappers. vLLM imports their targets early, so this module imports neither vLLM nor the kernels."""

from typing import Any

from radiance_hooks.toolkit.wrapping import Args, Kwargs, Wrapped, argument


def norm(wrapped: Wrapped, module: Any, args: Args, kwargs: Kwargs) -> Any:
    site = getattr(module, "radiance_norm", None)
    if site is None:
        return wrapped(*args, **kwargs)
    residual = argument(args, kwargs, 1, "residual")
    normed, new_residual = site.produce(module, argument(args, kwargs, 0, "x"), residual)
    return normed if residual is None else (normed, new_residual)


def nvidia_norm(wrapped: Wrapped, module: Any, args: Args, kwargs: Kwargs) -> Any:
    """vLLM's NVIDIA classes expect two normed results: one for the wide projection, one for `in_proj_ba`."""
    site = getattr(module, "radiance_norm", None)
    if site is None:
        return wrapped(*args, **kwargs)
    x, residual = argument(args, kwargs, 0, "x"), argument(args, kwargs, 1, "residual")
    if residual is not None and getattr(module, "reduce_inputs", False):
        linear = argument(args, kwargs, 2, "linear")
        return site.after_all_reduce(module, x, residual, linear, lambda: wrapped(*args, **kwargs))
    normed, new_residual = site.produce(module, x, residual)
    return normed, normed, new_residual


def silu_mul(wrapped: Wrapped, module: Any, args: Args, kwargs: Kwargs) -> Any:
    site = getattr(module, "radiance_silu", None)
    return wrapped(*args, **kwargs) if site is None else site.produce(argument(args, kwargs, 0, "x"))


def convolution(wrapped: Wrapped, conv: Any, args: Args, kwargs: Kwargs) -> Any:
    site = getattr(conv, "radiance_conv", None)
    return wrapped(*args, **kwargs) if site is None else site.produce(conv, *args, **kwargs)


def gdn_projection(wrapped: Wrapped, gdn: Any, args: Args, kwargs: Kwargs) -> Any:
    """The compiled classes, and ROCm's AITER path."""
    site = getattr(gdn.out_proj, "radiance_gdn", None)
    if site is None:
        return wrapped(*args, **kwargs)
    x, z = argument(args, kwargs, 0, "core_attn_out"), argument(args, kwargs, 1, "z")
    return gdn.out_proj(site.produce(x, z, gdn.norm.weight))[0]


def gdn_norm(wrapped: Wrapped, instance: None, args: Args, kwargs: Kwargs) -> Any:
    """The NVIDIA and AMD classes."""
    site = getattr(kwargs["out_proj"], "radiance_gdn", None)
    return (
        wrapped(*args, **kwargs) if site is None else site.produce(kwargs["x"], kwargs["z"], kwargs["weight"])
    )
