"""The description of a family. Its defaults are the usual layer: a norm, attention, a norm and a gated MLP."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from radiance_hooks import binding
from radiance_hooks.binding import compat

Readers = dict[str, Any]  # the linears that read a producer's result, by name, the widest first
Find = Callable[[Any], Readers | str]  # those in a decoder layer, or why no producer fits there


def attention_input(layer: Any) -> Readers:
    return {"qkv_proj": layer.self_attn.qkv_proj}


def mlp_input(layer: Any) -> Readers | str:
    if not compat.is_dense_mlp(layer.mlp):
        return "the MoE router and experts read unquantised activations"
    return {"gate_up_proj": layer.mlp.gate_up_proj}


def activation(layer: Any) -> tuple[Any, Any] | None:
    mlp = getattr(layer.mlp, "shared_expert", layer.mlp)
    is_known = compat.is_dense_mlp(mlp) and binding.is_exactly(mlp.act_fn, "SiluAndMul")
    return (mlp.act_fn, mlp.down_proj) if is_known else None


@dataclass(frozen=True)
class Family:
    # The group in names.toml that lists the family's decoder layer classes and their reviewed functions.
    layers: str
    norm_offset: int = 0  # a norm multiplies by this plus its weight
    after_input_norm: Find = attention_input
    after_mlp_norm: Find = mlp_input
    activation: Callable[[Any], tuple[Any, Any] | None] = activation  # the SiLU-mul, and the linear behind it
    convolutions: Callable[[Any], list[tuple[Any, Readers]]] = lambda layer: []  # between norms and linears
    adds_in_norm: bool = True  # otherwise the layer adds the residual itself, ahead of the norm
    # In a compiled model, our producers also take the place of Inductor's ahead of 16-bit and static FP8 GEMMs.
    chains_when_compiled: bool = False
    measured_when_compiled: tuple[str, ...] = ()  # the model types in which that chain has won on a card
    has_measured_prefills: bool = True
    why_unfit: Callable[[Any], str | None] = lambda layer: None


def since_036(layers: str) -> Callable[[Any], str | None]:
    """A `why_unfit` for a family whose code in earlier releases nobody has read."""
    return lambda layer: compat.why_not_since_036("fused_quant", layers)
