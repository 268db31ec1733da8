"""The names of release 0.1's `hooks.fp8_input`, for hooks that were written against them."""

from dataclasses import dataclass
from typing import Any

import torch

from radiance_hooks import LoadContext
from radiance_hooks.linears import describe
from radiance_hooks.linears.inputs import PER_128, PER_TOKEN, Activation
from radiance_hooks.linears.inputs import Input as Input
from radiance_hooks.linears.sites import unfusable as obstacle
from radiance_hooks.toolkit import obstacles
from radiance_hooks.toolkit.auto import MEASURED_CAPABILITY as MEASURED_CAPABILITY
from radiance_hooks.toolkit.auto import unless_forced as unless_forced
from radiance_hooks.toolkit.auto import unmeasured as unmeasured

per_token = PER_TOKEN.unpack


@dataclass(frozen=True)
class Scheme:
    """One scale per token, or one per `group_size` columns."""

    group_size: int | None

    def carry(
        self, q: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype, plain: torch.Tensor | None = None
    ) -> Activation:
        return (PER_128 if self.group_size else PER_TOKEN).carry(q, scale, dtype, plain)


def accepted_by(linear: Any, label: str) -> Scheme | str:
    view = describe(linear)
    return Scheme(view.input.group_size) if view.input.dynamic else view.why_no_producer(label)


def scheme_for(hook: str, linear: Any, label: str, context: LoadContext) -> Scheme | str:
    scheme = accepted_by(linear, label)
    return scheme if isinstance(scheme, str) else obstacle(context) or unmeasured(hook) or scheme


def cannot_run(vllm_config: Any, model_config: Any) -> str | None:
    return obstacles.no_kernels(LoadContext("", None, vllm_config, model_config, False))
