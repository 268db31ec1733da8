"""A third-party hook: one wrapper and one post-load step."""

import sys
import time
from collections.abc import Callable
from typing import Any

import radiance_hooks


def time_step(wrapped: Callable[..., Any], worker: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    start = time.perf_counter()
    result = wrapped(*args, **kwargs)
    milliseconds = 1e3 * (time.perf_counter() - start)
    if milliseconds > radiance_hooks.options("step_timer")["limit_ms"]:
        print(f"step_timer: a step took {milliseconds:.0f} ms", file=sys.stderr)
    return result


def announce(model: Any, context: radiance_hooks.LoadContext) -> str | None:
    if context.is_draft:
        return "drafting is not timed"
    print(f"step_timer: timing {type(model).__name__}", file=sys.stderr)
    return None
