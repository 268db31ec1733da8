"""Llama. vLLM runs Transformers' own layer, and replaces its norms, its linears and its activation."""

from typing import Any

from radiance_hooks import binding
from radiance_hooks.families.base import Family, since_036


def _why_unfit(layer: Any) -> str | None:
    if reason := since_036("llama_layers")(layer):
        return reason
    norms = layer.input_layernorm, layer.post_attention_layernorm
    is_merged = hasattr(layer.self_attn, "qkv_proj") and hasattr(layer.mlp, "gate_up_proj")
    if not is_merged or not all(binding.is_exactly(norm, "TPAwareRMSNorm") for norm in norms):
        return "vLLM has not replaced the layer's norms and merged its projections"
    return None


def _activation(layer: Any) -> tuple[Any, Any] | None:
    inner = getattr(layer.mlp.act_fn, "act", layer.mlp.act_fn)
    return (inner, layer.mlp.down_proj) if binding.is_exactly(inner, "SiluAndMul") else None


FAMILY = Family(
    "llama_layers",
    after_mlp_norm=lambda layer: {"gate_up_proj": layer.mlp.gate_up_proj},
    activation=_activation,
    adds_in_norm=False,
    chains_when_compiled=True,
    measured_when_compiled=("llama",),
    why_unfit=_why_unfit,
)
