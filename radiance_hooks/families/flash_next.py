"""Qwen3.8-Flash-Next, or `qwen4_exp`. It has Qwen3.5's gated delta net, attention and experts."""

from radiance_hooks.families.base import Family, since_036

_NO_NORM = "its layers have hyper-connections in place of an add and a norm"

FAMILY = Family(
    "flash_next_layers",
    after_input_norm=lambda layer: _NO_NORM,
    after_mlp_norm=lambda layer: _NO_NORM,
    has_measured_prefills=False,
    why_unfit=since_036("flash_next_layers"),
)
