"""A worker's stages: its environment, its rank, its loaded models and its end."""

import weakref
from typing import Any

from radiance_hooks.engine import post_load, runtime
from radiance_hooks.hooks.lifecycle import ray, settings
from radiance_hooks.toolkit.eager import note_if_eager
from radiance_hooks.toolkit.wrapping import Args, Kwargs, Wrapped, argument

_prepared: weakref.WeakSet[Any] = weakref.WeakSet()


def follow_environment(wrapped: Wrapped, wrapper: Any, args: Args, kwargs: Kwargs) -> Any:
    """Ray hands a worker the driver's variables only now, long after it imported vLLM."""
    ray.join_drivers_run()
    runtime.refresh()
    return wrapped(*args, **kwargs)


def learn_rank(wrapped: Wrapped, wrapper: Any, args: Args, kwargs: Kwargs) -> Any:
    if runtime.engine is not None:
        runtime.engine.log.identity["rank"] = wrapper.worker.rank
        parallel = wrapper.vllm_config.parallel_config
        if parallel.data_parallel_size > 1 or parallel.data_parallel_index:
            runtime.engine.log.identity["dp_rank"] = parallel.data_parallel_index
        settings.stand_down_for_unseen(runtime.engine, wrapper.vllm_config)
    return wrapped(*args, **kwargs)


def run_post_load(wrapped: Wrapped, loader: Any, args: Args, kwargs: Kwargs) -> Any:
    """Still inside vLLM's weight pool and memory accounting, and ahead of LoRA, compilation and capture."""
    model = wrapped(*args, **kwargs)
    if runtime.engine is not None and model not in _prepared:  # one loader may fall back on another
        _prepared.add(model)
        vllm_config = argument(args, kwargs, 0, "vllm_config")
        model_config = argument(args, kwargs, 1, "model_config")
        post_load.run(runtime.engine, model, vllm_config, model_config, model_config.runner_type == "draft")
        note_if_eager(model)
    return model


def summarise_at_shutdown(wrapped: Wrapped, wrapper: Any, args: Args, kwargs: Kwargs) -> Any:
    """First, because vLLM kills a worker that is slow to stop."""
    runtime.farewell()
    return wrapped(*args, **kwargs)
