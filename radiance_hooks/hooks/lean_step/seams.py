"""The wrappers. vLLM imports their targets early, so this module imports no vLLM until it is called."""

import dataclasses
import functools
from contextvars import ContextVar
from typing import Any

import radiance_hooks
from radiance_hooks.hooks.lean_step import HOOK, replayssm
from radiance_hooks.toolkit.wrapping import Args, Kwargs, Wrapped, argument

_sampling: ContextVar[Any] = ContextVar("sampling", default=None)  # the steps whose sampler is running
_drafting: ContextVar[Any] = ContextVar("drafting", default=None)  # the graphs whose drafter is running


def set_up(wrapped: Wrapped, runner: Any, args: Args, kwargs: Kwargs) -> None:
    from radiance_hooks.hooks.lean_step import plan

    wrapped(*args, **kwargs)
    plan.take_over(runner)


def other_runner(wrapped: Wrapped, wrapper: Any, args: Args, kwargs: Kwargs) -> Any:
    """A platform may bring a model runner of its own, which never comes to `set_up`."""
    result = wrapped(*args, **kwargs)
    runner = getattr(wrapper.worker, "model_runner", None)
    if not hasattr(runner, "radiance_steps"):
        radiance_hooks.skipped(HOOK, f"it does not support the model runner {type(runner).__name__}")
    return result


def dummy_batch(wrapped: Wrapped, cls: Any, args: Args, kwargs: Kwargs) -> Any:
    """Every dummy run and every capture begins here, and overwrites the runner's buffers."""
    if steps := getattr(argument(args, kwargs, 2, "input_buffers"), "radiance_steps", None):
        steps.forget()
    return wrapped(*args, **kwargs)


def wake_up(wrapped: Wrapped, worker: Any, args: Args, kwargs: Kwargs) -> Any:
    if steps := getattr(worker.model_runner, "radiance_steps", None):
        steps.forget()
    return wrapped(*args, **kwargs)


def inputs(wrapped: Wrapped, runner: Any, args: Args, kwargs: Kwargs) -> Any:
    if (steps := getattr(runner, "radiance_steps", None)) is None:
        return wrapped(*args, **kwargs)
    scheduled = argument(args, kwargs, 0, "scheduler_output")
    requests = argument(args, kwargs, 1, "batch_req_state")
    if steps.begin(runner, scheduled, requests, argument(args, kwargs, 2, "batch_desc")) is None:
        steps.batch = wrapped(*args, **kwargs)
    return steps.batch


def block_tables(wrapped: Wrapped, tables: Any, args: Args, kwargs: Kwargs) -> Any:
    if (steps := getattr(tables, "radiance_steps", None)) is None:
        return wrapped(*args, **kwargs)
    # Metadata that vLLM builds gets new tensors.
    if not steps.quiet or steps.metadata is None or steps.block_tables is None:
        steps.block_tables = wrapped(*args, **kwargs)
    return steps.block_tables


def _left_out(kind_of_step: str) -> Wrapped:
    def seam(wrapped: Wrapped, owner: Any, args: Args, kwargs: Kwargs) -> None:
        steps = getattr(owner, "radiance_steps", None)
        if steps is None or not getattr(steps, kind_of_step):
            wrapped(*args, **kwargs)

    return seam


move_states = _left_out("quiet")
drafter_settings = _left_out("steady")  # the drafter's copies of the batch's order, temperatures and seeds


def attention_metadata(wrapped: Wrapped, state: Any, args: Args, kwargs: Kwargs) -> Any:
    if (steps := getattr(state, "radiance_steps", None)) is None:
        return wrapped(*args, **kwargs)
    return steps.attention_metadata(
        state, argument(args, kwargs, 0, "input_batch"), lambda: wrapped(*args, **kwargs)
    )


def forward_context(wrapped: Wrapped, instance: None, args: Args, kwargs: Kwargs) -> Any:
    """Layers find their metadata in the forward context, and must not find the objects that are kept."""
    context = on_the_host(wrapped, instance, args, kwargs)
    if for_layers := getattr(context.attn_metadata, "for_layers", None):
        context.attn_metadata = for_layers()
    return context


def _once_written(field: str) -> Wrapped:
    def seam(wrapped: Wrapped, owner: Any, args: Args, kwargs: Kwargs) -> Any:
        steps = getattr(owner, "radiance_steps", None)
        if (
            steps is None
            or steps.written is None
            or argument(args, kwargs, 0, "input_batch") is not steps.batch
        ):
            return wrapped(*args, **kwargs)
        return getattr(steps.written, field)

    return seam


slots, model_inputs = _once_written("attention"), _once_written("model_inputs")


def sample(wrapped: Wrapped, runner: Any, args: Args, kwargs: Kwargs) -> Any:
    steps = getattr(runner, "radiance_steps", None)
    if steps is None or not steps.steady:
        return wrapped(*args, **kwargs)
    hidden_states, grammar = (
        argument(args, kwargs, 0, "hidden_states"),
        argument(args, kwargs, 2, "grammar_output"),
    )

    def work() -> Any:
        """Without drafts every token of a decode step is sampled from, so a slice can stand in for three gathers."""
        if not steps.plain_sampler or steps.batch.num_tokens != steps.batch.num_reqs:
            return wrapped(*args, **kwargs)
        batch = dataclasses.replace(steps.batch, logits_indices=slice(steps.batch.num_reqs))
        token = _sampling.set(steps)
        try:
            return wrapped(hidden_states, batch, grammar)
        finally:
            _sampling.reset(token)

    if steps.head_graph and steps.replays and grammar is None:
        result = steps.head_graph.sample(work, hidden_states, steps.batch)
        steps.sampled_in_graph = steps.head_graph.has_replayed
        return result
    return work()


def _from_graph(name: str) -> Wrapped:
    def seam(wrapped: Wrapped, owner: Any, args: Args, kwargs: Kwargs) -> Any:
        steps = getattr(owner, "radiance_steps", None)
        if steps is None or not (steps.quiet and steps.sampled_in_graph and steps.draft_graphs):
            return wrapped(*args, **kwargs)
        token = _drafting.set(steps.draft_graphs)
        try:
            return steps.draft_graphs.run(name, lambda: wrapped(*args, **kwargs), *args, *kwargs.values())
        finally:
            _drafting.reset(token)

    return seam


count_drafts, update_requests, draft = map(_from_graph, ("counts", "update", "draft"))


def on_the_host(wrapped: Wrapped, instance: Any, args: Args, kwargs: Kwargs) -> Any:
    if (graphs := _drafting.get()) is not None:
        graphs.note_host_work()
    return wrapped(*args, **kwargs)


def full_graph(wrapped: Wrapped, manager: Any, args: Args, kwargs: Kwargs) -> None:
    if _drafting.get() is not None:
        from radiance_hooks.hooks.lean_step.graphs import capturing

        if (capture := capturing.get()) is not None:
            return capture.insert(functools.partial(wrapped, *args, **kwargs))
    return wrapped(*args, **kwargs)


def sampled_counts(wrapped: Wrapped, instance: None, args: Args, kwargs: Kwargs) -> Any:
    """Without drafts each decoding request samples one token and rejects none."""
    if (steps := _sampling.get()) is None:
        return wrapped(*args, **kwargs)
    if steps.counts is None:
        steps.counts = wrapped(*args, **kwargs)
    return steps.counts


def save_states(wrapped: Wrapped, state: Any, args: Args, kwargs: Kwargs) -> None:
    steps = getattr(state, "radiance_steps", None)
    if steps is None or not steps.quiet:
        wrapped(*args, **kwargs)
    elif steps.drafting:  # without the lengths, vLLM only notes how many drafts were accepted
        note = functools.partial(
            wrapped, argument(args, kwargs, 0, "idx_mapping"), argument(args, kwargs, 1, "num_sampled")
        )
        if state.cache_config.use_replayssm:
            replayssm.commit_quietly(
                state, note, steps.batch, argument(args, kwargs, 2, "num_computed_tokens")
            )
        else:
            note()


def finish(wrapped: Wrapped, runner: Any, args: Args, kwargs: Kwargs) -> Any:
    """The next step reuses this one only if it completed. After a failed forward pass, vLLM returns None here."""
    output = wrapped(*args, **kwargs)
    if steps := getattr(runner, "radiance_steps", None):
        steps.finished, steps.steady, steps.quiet = output is not None, False, False
    return output
