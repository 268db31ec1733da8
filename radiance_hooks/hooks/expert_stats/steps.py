"""Follows a warmed-up model runner, to tell the counters how many tokens each forward pass really has.

The runner and its drafter are wrapped as objects. Their classes differ by release, platform and speculative
method, and by now no wrapper can end up inside a CUDA graph.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from radiance_hooks.binding import compat
from radiance_hooks.toolkit.wrapping import Args, Kwargs, Wrapped, argument

# Called ahead of a draft pass with its unpadded size. The last is the V1 runner's, up to vLLM 0.33.
_DRAFT_SIZES = {
    "_prepare_eplb_forward": "num_unpadded_tokens",
    "on_multi_step_decode_begin": "num_reqs",
    "_determine_batch_execution_and_padding": "num_tokens",
}


class Listener(Protocol):
    """What is told of the runner's steps: in a server, the `Recorder`."""

    def expect(self, part: str, tokens: int) -> None: ...
    def step(self) -> AbstractContextManager[None]: ...
    def paused(self) -> AbstractContextManager[None]: ...


def follow(runner: Any, recorder: Listener) -> None:
    def prepare(wrapped: Wrapped, args: Args, kwargs: Kwargs) -> Any:
        batch = wrapped(*args, **kwargs)
        recorder.expect("target", batch.num_tokens)
        return batch

    def prepare_v1(wrapped: Wrapped, args: Args, kwargs: Kwargs) -> Any:
        recorder.expect("target", argument(args, kwargs, 0, "scheduler_output").total_num_scheduled_tokens)
        return wrapped(*args, **kwargs)

    def draft(name: str, wrapped: Wrapped, args: Args, kwargs: Kwargs) -> Any:
        recorder.expect("draft", argument(args, kwargs, 0, name))
        return wrapped(*args, **kwargs)

    _wrap(runner, "prepare_inputs", prepare)
    _wrap(runner, "_prepare_inputs", prepare_v1)
    _wrap(runner, "execute_model", functools.partial(_inside, recorder.step))
    _wrap(runner, "sample_tokens", functools.partial(_inside, recorder.step))
    _wrap(runner, "_dummy_run", functools.partial(_inside, recorder.paused))  # an idle data-parallel rank
    drafter = compat.drafter_of(runner)
    for method, name in _DRAFT_SIZES.items():
        _wrap(drafter, method, functools.partial(draft, name))


def _inside(
    scope: Callable[[], AbstractContextManager[None]], wrapped: Wrapped, args: Args, kwargs: Kwargs
) -> Any:
    with scope():
        return wrapped(*args, **kwargs)


def _wrap(owner: Any, method: str, wrapper: Callable[[Wrapped, Args, Kwargs], Any]) -> None:
    if (original := getattr(owner, method, None)) is not None:
        setattr(owner, method, functools.wraps(original)(lambda *args, **kw: wrapper(original, args, kw)))
