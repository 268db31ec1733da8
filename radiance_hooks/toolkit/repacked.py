"""Weights in a layout of ours, and the refusal of whatever would take them for vLLM's.

Each refusal comes before anything has changed, and only if such a weight is concerned.
"""

import functools
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from radiance_hooks import HookError
from radiance_hooks.binding import compat
from radiance_hooks.toolkit.rehearsal import Weights, rehearse_loading
from radiance_hooks.toolkit.wrapping import Args, Kwargs, Wrapped, argument


class Layout(NamedTuple):
    hook: str
    can_be_saved: bool  # the hook turns it back into vLLM's for `save_sharded_state`
    forms: dict[str, tuple[torch.Size, torch.dtype]]  # of the layer's parameters, by name


_guarded: "weakref.WeakSet[Any]" = weakref.WeakSet()


def protect(model: Any, layer: Any, hook: str, can_be_saved: bool = False) -> None:
    """Call this once the layer's parameters are in the hook's layout."""
    layer.radiance_layout = Layout(hook, can_be_saved, _forms_of(layer))
    if model not in _guarded:
        _guarded.add(model)
        model.register_load_state_dict_pre_hook(_refuse_state_dict)
        if hasattr(model, "load_weights"):
            model.load_weights = _guarding(model, model.load_weights)


def parameters(model: Any, hook: str | None = None) -> dict[str, Layout]:
    """The names of those that are in our layouts now, or in one hook's.

    A training framework may give a layer the checkpoint's shapes again, load it, and have it processed once more.
    """
    return {
        f"{prefix.removesuffix('.base_layer')}.{name}": layout
        for prefix, layer in model.named_modules(remove_duplicate=False)
        if (layout := vars(layer).get("radiance_layout")) and hook in (None, layout.hook)
        if layout.forms.items() <= _forms_of(layer).items()
        for name in layout.forms
    }


def _forms_of(layer: Any) -> dict[str, tuple[torch.Size, torch.dtype]]:
    held = layer.named_parameters(recurse=False, remove_duplicate=False)
    return {name: (part.shape, part.dtype) for name, part in held if name != "bias"}


def refusal(hook: str, name: str, consequence: str) -> HookError:
    return HookError(
        f"{hook} keeps {name} in a layout of its own, so {consequence}. Nothing has changed. Use reload_weights"
        f" with the checkpoint's tensors, or start the server with RADIANCE_HOOK_{hook.upper()}=0"
    )


def _refuse_any(ours: dict[str, Layout], names: Iterable[str], consequence: str) -> None:
    for name in names:
        if name in ours:
            raise refusal(ours[name].hook, name, consequence)


def _refuse_state_dict(model: Any, state: dict[str, Tensor], prefix: str, *others: Any) -> None:
    names = (name.removeprefix(prefix) for name in state)
    _refuse_any(parameters(model), names, "load_state_dict cannot write it")


def _guarding(model: Any, load_weights: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load_weights)
    def guarded(weights: Weights, *args: Any, **kwargs: Any) -> Any:
        if not compat.is_reloading(model) and (ours := parameters(model)):

            def refuse(name: str, tensor: Tensor) -> None:
                raise refusal(ours[name].hook, name, "load_weights cannot write it outside a reload")

            seen: list[tuple[str, Tensor]] = []
            rehearse_loading(model, _noting(weights, seen), ours, refuse)
            weights = seen
        return load_weights(weights, *args, **kwargs)

    return guarded


def _noting(weights: Weights, seen: list[tuple[str, Tensor]]) -> Weights:
    """Yields the weights and records them in `seen`. An iterator may reuse its buffer, so its tensors are copied."""
    for name, tensor in weights:
        seen.append((name, tensor if isinstance(weights, Collection) else tensor.to("cpu", copy=True)))
        yield name, tensor


def refuse_kernel_format(wrapped: Wrapped, worker: Any, args: Args, kwargs: Kwargs) -> Any:
    """For `reload_weights`. A tensor in the layout of vLLM's kernel may have the very shape of ours."""
    given = argument(args, kwargs, 0, "weights_iterator")
    if argument(args, kwargs, 2, "is_checkpoint_format") is not False:
        return wrapped(*args, **kwargs)
    if ours := parameters(worker.get_model()):
        seen: list[tuple[str, Tensor]] = []
        names = ours if given is None else (name for name, _ in _noting(given, seen))
        _refuse_any(ours, names, "a reload in kernel format cannot write it")
        return wrapped(weights_iterator=seen, is_checkpoint_format=False)
    return wrapped(*args, **kwargs)


def refuse_sharded_state(wrapped: Wrapped, worker: Any, args: Args, kwargs: Kwargs) -> Any:
    ours = parameters(worker.get_model())
    _refuse_any(
        ours, (name for name in ours if not ours[name].can_be_saved), "no server could load a saved copy"
    )
    return wrapped(*args, **kwargs)


def refuse_tensorizer(wrapped: Wrapped, worker: Any, args: Args, kwargs: Kwargs) -> Any:
    ours = parameters(worker.get_model())
    _refuse_any(ours, ours, "no server could load a saved copy")
    return wrapped(*args, **kwargs)
