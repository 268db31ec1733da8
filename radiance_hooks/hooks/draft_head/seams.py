"""The wrappers. They are imported with vLLM's worker, so they import vLLM and the kernels only when needed."""

from typing import TYPE_CHECKING, Any

import radiance_hooks
from radiance_hooks.binding import compat
from radiance_hooks.hooks.draft_head import HOOK, traffic
from radiance_hooks.toolkit import ranks
from radiance_hooks.toolkit.wrapping import Args, Kwargs, Wrapped, argument

if TYPE_CHECKING:
    from radiance_hooks.hooks.draft_head.head import DraftHead


def swap_after_loading(wrapped: Wrapped, speculator: Any, args: Args, kwargs: Kwargs) -> Any:
    """By now the drafter shares the target's head, and vLLM still counts new memory as weights."""
    result = wrapped(*args, **kwargs)
    if (wanted := getattr(speculator.model, "radiance_wanted_head", None)) is not None:
        from radiance_hooks.hooks.draft_head import swap

        swap.swap_head(speculator, wanted)
    return result


def agree_before_profiling(wrapped: Wrapped, worker: Any, args: Args, kwargs: Kwargs) -> Any:
    """Wraps the first thing that vLLM asks of its workers once the driver has compared them."""
    if (speculator := compat.drafter_of(worker.model_runner)) is not None:
        from radiance_hooks.hooks.draft_head import swap

        swap.agree_on_head(speculator)
    return wrapped(*args, **kwargs)


def fail_together(wrapped: Wrapped, worker: Any, args: Args, kwargs: Kwargs) -> Any:
    """Wraps `refresh_afterwards`. If one rank's reload fails, all raise, or the others would wait for its rows."""
    if (head := head_of(worker)) is None or not head.exchanges_rows:
        return wrapped(*args, **kwargs)
    with ranks.together():
        return wrapped(*args, **kwargs)


def refresh_afterwards(wrapped: Wrapped, worker: Any, args: Args, kwargs: Kwargs) -> Any:
    result = wrapped(*args, **kwargs)
    if (upkeep := _upkeep_of(worker)) is not None:
        upkeep.refresh()
    return result


def refresh_if_written(wrapped: Wrapped, worker: Any, args: Args, kwargs: Kwargs) -> Any:
    if (upkeep := _upkeep_of(worker)) is not None and upkeep.is_due():
        upkeep.refresh()
    return wrapped(*args, **kwargs)


def count_as_write(wrapped: Wrapped, embedding: Any, args: Args, kwargs: Kwargs) -> Any:
    """vLLM's loader writes through `.data`, which torch does not count as a change of the parameter."""
    from torch.autograd.graph import increment_version

    increment_version(argument(args, kwargs, 0, "param"))
    return wrapped(*args, **kwargs)


def _upkeep_of(worker: Any) -> Any:
    return getattr(compat.drafter_of(worker.model_runner), "radiance_upkeep", None)


def restore_on_waking(wrapped: Wrapped, worker: Any, args: Args, kwargs: Kwargs) -> Any:
    result, tags = wrapped(*args, **kwargs), argument(args, kwargs, 0, "tags")
    if (head := head_of(worker)) is not None and (tags is None or "weights" in tags):
        head.restore_layout()
    return result


def watch_traffic(wrapped: Wrapped, core: Any, args: Args, kwargs: Kwargs) -> None:
    wrapped(*args, **kwargs)
    options = radiance_hooks.options(HOOK)
    if options["vocab"] or options["count"]:
        listed = next(filter(None, core.model_executor.collective_rpc(_listed_ids)), None)
        if listed is not None:
            core.radiance_traffic = traffic.Watch(listed, options["warn_below"], options["warn_window"])


def count_traffic(wrapped: Wrapped, core: Any, args: Args, kwargs: Kwargs) -> Any:
    """A step's outputs have the new tokens on the host, whichever scheduler the user has brought."""
    result = wrapped(*args, **kwargs)
    if (watch := getattr(core, "radiance_traffic", None)) is not None and (by_client := result[0]):
        outputs = (output for client in by_client.values() for output in client.outputs)
        watch.count([token for output in outputs for token in output.new_token_ids])
    return result


def check_drafts(wrapped: Wrapped, worker: Any, args: Args, kwargs: Kwargs) -> Any:
    """Both model runners draft at the end of this call. Dummy runs do not come here."""
    result = wrapped(*args, **kwargs)
    if (check := getattr(compat.drafter_of(worker.model_runner), "radiance_check", None)) is not None:
        check.step()
    return result


def head_of(worker: Any) -> "DraftHead | None":
    return getattr(compat.drafter_of(worker.model_runner), "radiance_head", None)


def _listed_ids(worker: Any) -> list[int] | None:
    return None if (head := head_of(worker)) is None else head.listed
