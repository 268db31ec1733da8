"""The wrapper. It is imported with vLLM's model code, so it imports neither vLLM nor the kernels."""

from typing import Any

from radiance_hooks.toolkit.wrapping import Args, Kwargs, Wrapped


def hold_gate_back(wrapped: Wrapped, layer: Any, args: Args, kwargs: Kwargs) -> Any:
    """Hides the gate from vLLM's attention, so that our kernel can apply it just before `o_proj`."""
    *qkv, gate = wrapped(*args, **kwargs)
    if (site := getattr(layer, "radiance_gate", None)) is None:
        return *qkv, gate
    site.gate = gate
    return *qkv, None
