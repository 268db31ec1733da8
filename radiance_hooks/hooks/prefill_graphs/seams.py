"""The wrappers. vLLM imports their targets early, so this module imports neither vLLM nor the kernels."""

from typing import Any

from radiance_hooks import binding
from radiance_hooks.hooks.prefill_graphs import HOOK, includes_replicas
from radiance_hooks.toolkit import graphs, ranks
from radiance_hooks.toolkit.idle import leave_to_stock
from radiance_hooks.toolkit.wrapping import Args, Kwargs, Wrapped, argument


def _graphs_of(owner: Any) -> Any:
    return getattr(owner.vllm_config.compilation_config, "radiance_graphs", None)


def note_choice(wrapped: Wrapped, vllm_config: Any, args: Args, kwargs: Kwargs) -> Any:
    graphs.note_choice(vllm_config.compilation_config)
    return wrapped(*args, **kwargs)


def capture(wrapped: Wrapped, manager: Any, args: Args, kwargs: Kwargs) -> Any:
    """Acts only on the target model's graph manager. The drafter's managers have other classes."""
    if binding.is_exactly(manager, "ModelCudaGraphManager"):
        ours = _graphs_of(manager)
        if ranks.all_true(ours is not None, includes_replicas()):  # or their graphs would deadlock
            ours.before_capture(manager, argument(args, kwargs, 0, "create_forward_fn"))
        elif ours is not None:
            manager.vllm_config.compilation_config.radiance_graphs = None
            leave_to_stock(HOOK, "on another rank it has left the graphs to vLLM", model="target")
    return wrapped(*args, **kwargs)


def note_step(wrapped: Wrapped, state: Any, args: Args, kwargs: Kwargs) -> Any:
    if (ours := _graphs_of(state)) is None:
        return wrapped(*args, **kwargs)
    batch, mode = argument(args, kwargs, 0, "input_batch"), argument(args, kwargs, 1, "cudagraph_mode")
    ours.tokens = ours.size_if_ours(batch, mode, argument(args, kwargs, 6, "for_capture"))
    try:
        return wrapped(*args, **kwargs)
    finally:
        ours.tokens = 0


def build(wrapped: Wrapped, builder: Any, args: Args, kwargs: Kwargs) -> Any:
    ours = _graphs_of(builder)
    return ours.build(builder, *args, **kwargs) if ours and ours.tokens else wrapped(*args, **kwargs)


def for_other_group(wrapped: Wrapped, builder: Any, args: Args, kwargs: Kwargs) -> Any:
    ours = _graphs_of(builder)
    return (
        ours.for_other_group(builder, *args, **kwargs) if ours and ours.tokens else wrapped(*args, **kwargs)
    )


def layer(wrapped: Wrapped, gdn: Any, args: Args, kwargs: Kwargs) -> Any:
    ours = _graphs_of(gdn)
    if ours is None or ours.step_of(gdn) is None:
        return wrapped(*args, **kwargs)
    with ours.without_breaks():
        return wrapped(*args, **kwargs)


def core(wrapped: Wrapped, gdn: Any, args: Args, kwargs: Kwargs) -> None:
    ours = _graphs_of(gdn)
    step = ours and ours.step_of(gdn)
    return step.run(gdn, *args, **kwargs) if step else wrapped(*args, **kwargs)
