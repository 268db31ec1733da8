"""The wrappers. They are imported with vLLM's worker, so they import the kernels only for a packed model."""

from collections.abc import Collection
from typing import Any

from torch import Tensor

from radiance_hooks import HookError
from radiance_hooks.binding import compat
from radiance_hooks.hooks.packed_bf16 import HOOK, state_dict
from radiance_hooks.toolkit import repacked
from radiance_hooks.toolkit.rehearsal import Weights, rehearse_loading
from radiance_hooks.toolkit.wrapping import Args, Kwargs, Wrapped, argument

_ADVICE = "Start the server on these weights, and such a layer stays plain"


def save_plain_weights(wrapped: Wrapped, worker: Any, args: Args, kwargs: Kwargs) -> Any:
    with state_dict.saving():
        return wrapped(*args, **kwargs)


def try_packing_first(wrapped: Wrapped, worker: Any, args: Args, kwargs: Kwargs) -> Any:
    """Reads the new weights an extra time, where that is possible, to refuse them before anything has changed."""
    model, given = worker.get_model(), argument(args, kwargs, 0, "weights_iterator")
    in_kernel_format = argument(args, kwargs, 2, "is_checkpoint_format") is False
    if repacked.parameters(model, HOOK) and not in_kernel_format:
        if given is None:
            config, path = worker.vllm_config, argument(args, kwargs, 1, "weights_path")
            _try_packing(
                model, compat.checkpoint_weights(model, config.model_config, config.load_config, path)
            )
        elif isinstance(given, Collection):
            _try_packing(model, given)
    return wrapped(*args, **kwargs)


def _try_packing(model: Any, weights: Weights) -> None:
    from radiance_kernels.formats.packed_bf16 import TooManyExceptions, pack

    def try_one(name: str, tensor: Tensor) -> None:
        try:
            pack(tensor.to(model.get_parameter(name).device).bfloat16())
        except TooManyExceptions as error:
            raise HookError(f"{HOOK} cannot reload {name}: {error}. Nothing has changed. {_ADVICE}") from None

    rehearse_loading(model, weights, repacked.parameters(model, HOOK), try_one)


def report_kept_layers(wrapped: Wrapped, instance: None, args: Args, kwargs: Kwargs) -> Any:
    """By now every layer is whole again, so the server can go on and take other weights."""
    result, reasons = wrapped(*args, **kwargs), []
    for layer in argument(args, kwargs, 0, "model").modules():
        if reason := getattr(getattr(layer, "quant_method", None), "why_not_reloaded", None):
            reasons.append(reason)
            layer.quant_method.why_not_reloaded = None
    if reasons:
        outcome = f"Layers that keep their earlier weights: {len(reasons)}. All others have the new ones"
        raise HookError(f"{HOOK} cannot reload {reasons[0]}. {outcome}. {_ADVICE}")
    return result
