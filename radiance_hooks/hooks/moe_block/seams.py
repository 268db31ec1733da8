"""The wrappers. vLLM imports their targets early, so this module imports neither vLLM nor the kernels."""

from typing import Any

from radiance_hooks.toolkit.wrapping import Args, Kwargs, Wrapped, argument


def block(wrapped: Wrapped, runner: Any, args: Args, kwargs: Kwargs) -> Any:
    site, x = getattr(runner, "radiance_block", None), argument(args, kwargs, 0, "hidden_states")
    return site.run(x) if site is not None and site.takes(x) else wrapped(*args, **kwargs)


def routes(wrapped: Wrapped, router: Any, args: Args, kwargs: Kwargs) -> Any:
    """Hands the router the choice that our kernels have made, so that all who watch the router see it."""
    return vars(router).get("radiance_routes") or wrapped(*args, **kwargs)


def norm(wrapped: Wrapped, module: Any, args: Args, kwargs: Kwargs) -> Any:
    site, x = getattr(module, "radiance_block", None), argument(args, kwargs, 0, "x")
    if site is None or not site.takes(x):
        return wrapped(*args, **kwargs)
    return site.norm(module, x, argument(args, kwargs, 1, "residual")) or wrapped(*args, **kwargs)
