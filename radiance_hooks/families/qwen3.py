"""Qwen3 and Qwen3-MoE."""

from radiance_hooks.families.base import Family, since_036

FAMILY = Family(
    "qwen3_layers",
    chains_when_compiled=True,
    measured_when_compiled=("qwen3",),
    why_unfit=since_036("qwen3_layers"),
)
