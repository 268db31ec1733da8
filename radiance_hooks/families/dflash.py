"""The DFlash drafters. DFlash2 has a convolution between each norm and its linear."""

from typing import Any

from radiance_hooks.families.base import Family, Readers, attention_input, mlp_input, since_036


def _after_input_norm(layer: Any) -> Readers:
    conv = getattr(layer, "attention_conv", None)
    return attention_input(layer) if conv is None else {"kernel_projection": conv.kernel_projection}


def _after_mlp_norm(layer: Any) -> Readers | str:
    conv = getattr(layer, "mlp_conv", None)
    return mlp_input(layer) if conv is None else {"kernel_projection": conv.kernel_projection}


def _convolutions(layer: Any) -> list[tuple[Any, Readers]]:
    if not hasattr(layer, "attention_conv"):
        return []
    return [
        (layer.attention_conv, attention_input(layer)),
        (layer.mlp_conv, {"gate_up_proj": layer.mlp.gate_up_proj}),
    ]


FAMILY = Family(
    "dflash_layers",
    after_input_norm=_after_input_norm,
    after_mlp_norm=_after_mlp_norm,
    convolutions=_convolutions,
    why_unfit=since_036("dflash_layers"),
)
