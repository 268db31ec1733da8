"""The wrapper. It is imported with vLLM's model code, so it imports neither vLLM nor the kernels."""

from typing import Any

from radiance_hooks.toolkit.wrapping import Args, Kwargs, Wrapped, argument


def attention(wrapped: Wrapped, layer: Any, args: Args, kwargs: Kwargs) -> Any:
    """vLLM applies the gate inline, so there is no smaller seam than the forward pass."""
    site = getattr(layer, "radiance_gate", None)
    if site is None:
        return wrapped(*args, **kwargs)
    projected = layer.qkv_proj(argument(args, kwargs, 1, "hidden_states"))[0]
    *qkv, gate = layer._project_qkv_gate(projected, argument(args, kwargs, 0, "positions"))
    return layer.o_proj(site.produce(layer.attn(*qkv), gate, layer.o_proj))[0]
