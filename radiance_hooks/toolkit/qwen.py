"""Which linears read each producer in the decoder layers of Qwen3.5, Qwen3-Next and the DFlash drafters."""

from typing import Any

from radiance_hooks import binding
from radiance_hooks.binding import compat

Readers = dict[str, Any]  # linears by name, the widest first


def decoder_layers(model: Any) -> list[Any]:
    """Those of the known families."""
    return [
        part for part in model.modules() if hasattr(part, "post_attention_layernorm") and not _unknown(part)
    ]


def after_input_norm(layer: Any) -> Readers | str:
    if after_convolutions(layer):
        return {"kernel_projection": layer.attention_conv.kernel_projection}
    gdn = getattr(layer, "linear_attn", None)
    if gdn is None:
        return _unknown(layer) or {"qkv_proj": layer.self_attn.qkv_proj}
    return _unknown(layer) or {"in_proj_qkvz": gdn.in_proj_qkvz, "in_proj_ba": gdn.in_proj_ba}


def after_mlp_norm(layer: Any) -> Readers | str:
    if after_convolutions(layer):
        return {"kernel_projection": layer.mlp_conv.kernel_projection}
    if not compat.is_dense_mlp(layer.mlp):
        return "the MoE router and experts read unquantised activations"
    return _unknown(layer) or {"gate_up_proj": layer.mlp.gate_up_proj}


def after_convolutions(layer: Any) -> list[tuple[Any, Readers]]:
    """DFlash2's, which stand between each norm and its linear."""
    if not binding.is_exactly(layer, "DFlash2Qwen3DecoderLayer"):
        return []
    return [
        (layer.attention_conv, {"qkv_proj": layer.self_attn.qkv_proj}),
        (layer.mlp_conv, {"gate_up_proj": layer.mlp.gate_up_proj}),
    ]


def dense_mlp(layer: Any) -> Any:
    """The layer's MLP or its shared expert, or None."""
    mlp = getattr(layer.mlp, "shared_expert", layer.mlp)
    return mlp if compat.is_dense_mlp(mlp) and binding.is_exactly(mlp.act_fn, "SiluAndMul") else None


def _unknown(layer: Any) -> str | None:
    if binding.is_exactly(layer, *binding.group("decoder_layers"), *binding.group("dflash_layers")):
        return None
    return f"{type(layer).__module__}.{type(layer).__name__} is not a decoder layer that this hook knows"
