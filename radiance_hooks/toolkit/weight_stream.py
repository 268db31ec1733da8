"""What `csf_scales` and `ple_table` share: the files and the model that a weight stream belongs to."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import radiance_hooks
from radiance_hooks.binding import names
from radiance_hooks.formats.checkpoint.source import Source, Stream, Weights
from radiance_hooks.toolkit.wrapping import Args, Kwargs, Wrapped, argument

if TYPE_CHECKING:
    import torch


@dataclass
class Load:
    """Kept on the loader. vLLM keeps that for as long as the model, so the references are weak."""

    model: Callable[[], Any] = lambda: None
    files: tuple[str, ...] = ()
    source: Callable[[], Source | None] = lambda: None  # shared by both hooks; its catalogue is large
    streamed: bool = False


def load_of(loader: Any) -> Load:
    return vars(loader).setdefault("_radiance_load", Load())


def note_model(wrapped: Wrapped, loader: Any, args: Args, kwargs: Kwargs) -> Any:
    """For `get_all_weights` and `load_weights`, which take the model in different places."""
    import torch

    models = (value for value in (*args, *kwargs.values()) if isinstance(value, torch.nn.Module))
    model = next(models, None)
    load_of(loader).model = (lambda: None) if model is None else weakref.ref(model)
    return wrapped(*args, **kwargs)


def note_files(wrapped: Wrapped, loader: Any, args: Args, kwargs: Kwargs) -> Any:
    """For `_prepare_weights`. RunAI's returns the files; the default loader's, a tuple with them second."""
    prepared = wrapped(*args, **kwargs)
    load_of(loader).files = tuple(prepared[1] if isinstance(prepared, tuple) else prepared)
    return prepared


def open_stream(wrapped: Wrapped, loader: Any, args: Args, kwargs: Kwargs) -> tuple[Weights, Source]:
    """Call either loader's `_get_weights_iterator`."""
    load = load_of(loader)
    load.files, load.source, load.streamed = (), lambda: None, True
    try:
        weights = wrapped(*args, **kwargs)
    except Exception as failure:  # vLLM's filters open the files
        _source(loader, args, kwargs).explain(failure)
        raise
    source = load.source() or _source(loader, args, kwargs)
    load.source = weakref.ref(source)
    return weights, source


def explained(weights: Weights, source: Source) -> Stream:
    """Adds the file and the tensor to a loader's error about a truncated file, which names neither."""
    try:
        yield from weights
    except Exception as failure:
        source.explain(failure)
        raise


def _source(loader: Any, args: Args, kwargs: Kwargs) -> Source:
    given = argument(args, kwargs, 0, "source") or kwargs["model_or_path"]
    prefix = getattr(given, "prefix", "")
    unused = getattr(given, "is_unused_weight", None) or argument(args, kwargs, 2, "is_unused_weight")
    encoder_only = getattr(loader, "_encoder_only_lm_prefixes", None) is not None

    def filtered(name: str) -> bool:
        if unused is not None and unused(name.removeprefix(prefix)):
            return True
        return encoder_only and name in source.catalog

    source = Source(str(getattr(given, "model_or_path", given)), load_of(loader).files, prefix, filtered)
    return source


def triton_device() -> "torch.device | None":
    """The card that this worker loads onto, if it has one."""
    import torch

    return (
        torch.device("cuda", torch.cuda.current_device()) if names.current_platform.is_cuda_alike() else None
    )


def skip_other_loaders(hook: str) -> Wrapped:
    """A wrapper for `load_model` that says why `hook` has nothing to do under a loader it does not patch."""

    def wrapper(wrapped: Wrapped, loader: Any, args: Args, kwargs: Kwargs) -> Any:
        model = wrapped(*args, **kwargs)
        if not load_of(loader).streamed:
            reason = f"load format {loader.load_config.load_format} reads no stream of checkpoint tensors"
            radiance_hooks.skipped(hook, reason)
        return model

    return wrapper
