"""The all-reduce that vLLM defers into a norm under tensor parallelism.

A rank whose check has failed runs vLLM's own norm beside ours, so we make exactly the collective calls that it makes.
"""

from typing import Any

from torch import Tensor

from radiance_hooks.binding import compat, names


def why_unknown(hook: str, norm: Any) -> str | None:
    return (
        compat.why_not_since_036(hook, "deferred_all_reduce")
        if getattr(norm, "reduce_inputs", False)
        else None
    )


def is_fused_with_norm(x: Tensor) -> bool:
    """Whether vLLM fuses the all-reduce with the norm, ahead of a linear that takes 16 bits."""
    return names._can_use_flashinfer(x, names.get_tp_group().world_size)[0]


def is_fused_with_quantiser(x: Tensor) -> bool:
    """Whether vLLM fuses the all-reduce with the quantiser, ahead of a linear that takes quantised input."""
    return names.quantising_workspace(x, names.get_tp_group().world_size) is not None
