"""Qwen3.5 and Qwen3-Next, whose layers have a gated delta net (GDN) or attention."""

from typing import Any

from radiance_hooks.families.base import Family, Readers, attention_input


def _mixer_input(layer: Any) -> Readers:
    if (gdn := getattr(layer, "linear_attn", None)) is None:
        return attention_input(layer)
    return {"in_proj_qkvz": gdn.in_proj_qkvz, "in_proj_ba": gdn.in_proj_ba}


FAMILY = Family("decoder_layers", norm_offset=1, after_input_norm=_mixer_input)
