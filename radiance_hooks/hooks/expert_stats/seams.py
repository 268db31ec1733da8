"""The wrappers. They are imported with vLLM's worker, so they import neither vLLM nor the kernels."""

from typing import TYPE_CHECKING, Any

from radiance_hooks.hooks.expert_stats import GRACE
from radiance_hooks.toolkit.wrapping import Args, Kwargs, Wrapped, argument

if TYPE_CHECKING:
    from radiance_hooks.hooks.expert_stats.recorder import Recorder

recorder: "Recorder | None" = None  # from the first MoE layer that this worker loads until it shuts down


def start_after_warm_up(wrapped: Wrapped, worker: Any, args: Args, kwargs: Kwargs) -> Any:
    if recorder is None:
        return wrapped(*args, **kwargs)
    with recorder.paused():  # elastic expert parallelism warms up again while serving
        result = wrapped(*args, **kwargs)
    recorder.start(worker.model_runner)
    return result


def write_at_shutdown(wrapped: Wrapped, wrapper: Any, args: Args, kwargs: Kwargs) -> Any:
    global recorder
    finished, recorder = recorder, None
    if finished is not None:
        finished.stop()
    return wrapped(*args, **kwargs)


def wait_for_the_last_write(wrapped: Wrapped, instance: None, args: Args, kwargs: Kwargs) -> Any:
    """By default `vllm serve` sends SIGKILL right after SIGTERM, and no worker reaches its shutdown."""
    return wrapped(argument(args, kwargs, 0, "procs"), max(argument(args, kwargs, 1, "timeout") or 0, GRACE))
