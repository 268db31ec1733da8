"""The wrappers. vLLM imports their targets early, so this module imports no vLLM until it is called."""

from typing import Any

from radiance_hooks import KernelError
from radiance_hooks.hooks.fused_sampler import HOOK
from radiance_hooks.toolkit.idle import give_up
from radiance_hooks.toolkit.wrapping import Args, Kwargs, Wrapped, argument


def set_up(wrapped: Wrapped, wrapper: Any, args: Args, kwargs: Kwargs) -> Any:
    """By now vLLM has measured its own sampler's memory, which a step that we cannot serve still needs."""
    result = wrapped(*args, **kwargs)
    try:
        from radiance_hooks.hooks.fused_sampler import plan
    except ImportError as error:
        give_up(HOOK, KernelError(f"the sampler's kernels do not import: {error}"), layer="sampler")
    else:
        plan.take_over(getattr(wrapper.worker, "model_runner", None))
    return result


def warm_up(wrapped: Wrapped, runner: Any, args: Args, kwargs: Kwargs) -> Any:
    """vLLM's own sampler is to compile and get its memory now, and not when a request first needs it."""
    sampler = (runner or argument(args, kwargs, 0, "model_runner")).sampler
    if (routes := getattr(sampler, "radiance_routes", None)) is None:
        return wrapped(*args, **kwargs)
    del sampler.radiance_routes
    try:
        return wrapped(*args, **kwargs)
    finally:
        sampler.radiance_routes = routes


def add_request(wrapped: Wrapped, sampler: Any, args: Args, kwargs: Kwargs) -> None:
    wrapped(*args, **kwargs)
    if routes := getattr(sampler, "radiance_routes", None):
        routes.add_request(argument(args, kwargs, 0, "req_idx"))


def sample(wrapped: Wrapped, sampler: Any, args: Args, kwargs: Kwargs) -> Any:
    routes = getattr(sampler, "radiance_routes", None)
    return (routes and routes.sample(*args, **kwargs)) or wrapped(*args, **kwargs)


def verify(wrapped: Wrapped, rejector: Any, args: Args, kwargs: Kwargs) -> Any:
    routes = getattr(rejector.sampler, "radiance_routes", None)
    return (routes and routes.verify(rejector, *args, **kwargs)) or wrapped(*args, **kwargs)


def keep_shards(wrapped: Wrapped, runner: Any, args: Args, kwargs: Kwargs) -> Any:
    routes = getattr(runner.sampler, "radiance_routes", None)
    if routes is None or (shards := getattr(runner, "radiance_shards", None)) is None:
        return wrapped(*args, **kwargs)
    batch, grammar = argument(args, kwargs, 1, "input_batch"), argument(args, kwargs, 2, "grammar_output")
    return shards.sample(lambda: wrapped(*args, **kwargs), routes, batch, grammar)
