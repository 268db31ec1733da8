"""The wrappers. They are imported with vLLM's worker, so they import neither vLLM nor the kernels."""

import contextlib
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
    recorder.start(worker.model_runner.device)
    return result


def step(wrapped: Wrapped, runner: Any, args: Args, kwargs: Kwargs) -> Any:
    with recorder.step() if recorder else contextlib.nullcontext():
        return wrapped(*args, **kwargs)


def dummy_run(wrapped: Wrapped, runner: Any, args: Args, kwargs: Kwargs) -> Any:
    """Dummy runs are not counted. An idle data-parallel rank makes them even while the server is serving."""
    with recorder.paused() if recorder else contextlib.nullcontext():
        return wrapped(*args, **kwargs)


def batch_size(wrapped: Wrapped, runner: Any, args: Args, kwargs: Kwargs) -> Any:
    batch = wrapped(*args, **kwargs)
    if recorder is not None:
        recorder.expect("target", batch.num_tokens)
    return batch


def batch_size_v1(wrapped: Wrapped, runner: Any, args: Args, kwargs: Kwargs) -> Any:
    if recorder is not None:
        recorder.expect("target", argument(args, kwargs, 0, "scheduler_output").total_num_scheduled_tokens)
    return wrapped(*args, **kwargs)


def _draft_size(parameter: str) -> Wrapped:
    """For a method that is called ahead of a draft pass, with its unpadded size as the first argument."""

    def seam(wrapped: Wrapped, drafter: Any, args: Args, kwargs: Kwargs) -> Any:
        if recorder is not None:
            recorder.expect("draft", argument(args, kwargs, 0, parameter))
        return wrapped(*args, **kwargs)

    return seam


draft_size = _draft_size("num_unpadded_tokens")
later_drafts_size = _draft_size("num_reqs")  # a graph may replay all further passes at once
draft_size_v1 = _draft_size("num_tokens")


def write_at_shutdown(wrapped: Wrapped, wrapper: Any, args: Args, kwargs: Kwargs) -> Any:
    global recorder
    finished, recorder = recorder, None
    if finished is not None:
        finished.stop()
    return wrapped(*args, **kwargs)


def wait_for_the_last_write(wrapped: Wrapped, instance: None, args: Args, kwargs: Kwargs) -> Any:
    """By default `vllm serve` sends SIGKILL right after SIGTERM, and no worker reaches its shutdown."""
    return wrapped(argument(args, kwargs, 0, "procs"), max(argument(args, kwargs, 1, "timeout") or 0, GRACE))
