"""The wrappers. vLLM imports their targets early, so this module imports no vLLM until it is called."""

from typing import Any

import radiance_hooks
from radiance_hooks.binding import names
from radiance_hooks.hooks.draft_lookup import HOOK, sizes
from radiance_hooks.hooks.draft_lookup.widths import Widths
from radiance_hooks.toolkit.wrapping import Args, Kwargs, Wrapped, argument


def speculative_config(wrapped: Wrapped, arguments: Any, args: Args, kwargs: Kwargs) -> Any:
    config = wrapped(*args, **kwargs)
    sizes.decide(arguments, config)
    return config


def graph_widths(wrapped: Wrapped, config: Any, args: Args, kwargs: Kwargs) -> dict[int, int]:
    """For each width of a decode step, the most requests that get a full graph."""
    (drafted, verified), most = sizes.of(config), config.scheduler_config.max_num_seqs
    if drafted == verified:
        return wrapped(*args, **kwargs)
    return {drafted + 1: most, verified + 1: min(most, radiance_hooks.options(HOOK)["most_requests"])}


def request_states(wrapped: Wrapped, states: Any, args: Args, kwargs: Kwargs) -> None:
    """vLLM keeps the requests' tokens in the host's memory, unless a drafter searches them."""
    searches = kwargs.get("num_speculative_steps") and not sizes.why_off(names.get_current_vllm_config())
    wrapped(*args, **kwargs | ({"use_dense_all_token_ids": True} if searches else {}))


def speculator(wrapped: Wrapped, instance: None, args: Args, kwargs: Kwargs) -> Any:
    config, *rest = args
    made = wrapped(sizes.for_drafter(config), *rest, **kwargs)
    if not sizes.why_off(config):
        from radiance_hooks.hooks.draft_lookup.drafter import Drafter

        made.propose = made.radiance_lookup = Drafter(made, config)
    return made


def start(wrapped: Wrapped, wrapper: Any, args: Args, kwargs: Kwargs) -> Any:
    result, runner = wrapped(*args, **kwargs), wrapper.worker.model_runner
    if drafter := getattr(getattr(runner, "speculator", None), "radiance_lookup", None):
        drafter.start(runner.req_states)
    else:
        radiance_hooks.skipped(HOOK, sizes.why_off(runner.vllm_config) or "this worker does not draft")
    return result


def count_drafts(wrapped: Wrapped, runner: Any, args: Args, kwargs: Kwargs) -> Any:
    """For vLLM's acceptance rate. It would count the further places of a narrow step as rejected drafts."""
    (drafted, verified), found = wrapped(*args, **kwargs), sizes.of(runner.vllm_config)
    return verified if found.verified > found.drafted else drafted, verified


def scheduler(wrapped: Wrapped, instance: Any, args: Args, kwargs: Kwargs) -> None:
    wrapped(*args, **kwargs)
    found, most = sizes.of(instance.vllm_config), radiance_hooks.options(HOOK)["most_requests"]
    instance.radiance_widths = Widths(found, most) if found.verified > found.drafted else None


def schedule(wrapped: Wrapped, instance: Any, args: Args, kwargs: Kwargs) -> Any:
    if widths := instance.radiance_widths:
        widths.trim(instance.running)
    return wrapped(*args, **kwargs)


def take_output(wrapped: Wrapped, instance: Any, args: Args, kwargs: Kwargs) -> Any:
    result = wrapped(*args, **kwargs)
    if widths := instance.radiance_widths:
        scheduled = argument(args, kwargs, 0, "scheduler_output")
        widths.note(instance.running, scheduled, argument(args, kwargs, 1, "model_runner_output"))
    return result
