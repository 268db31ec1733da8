"""The two ways of running both projections. Each gives their results, or None to leave the step to vLLM."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from radiance_hooks import fired, skipped
from radiance_hooks.hooks.gdn_merge import HOOK
from radiance_hooks.linears.base import Joined
from radiance_hooks.linears.gemm import Gemm
from radiance_hooks.linears.inputs import Input
from radiance_hooks.toolkit.addresses import addresses_of
from radiance_kernels.gemm import narrow

MOST_TOKENS_BESIDE = 64


@dataclass
class Tally:
    """Shared by a model's layers."""

    layers: int = 0


@dataclass
class Merged:
    format: str
    gemm: Joined
    widths: tuple[int, int]
    quantises: bool  # each linear would otherwise quantise a 16-bit input for itself
    tally: Tally
    places: list[int]  # of the parameters, while they are parts of the merged weight

    def project(self, gdn: Any, x: Input, quantised: Input | None) -> tuple[Tensor, Tensor] | None:
        """`x` is what `in_proj_ba` would have read. `quantised`, if given, is the same for `in_proj_qkvz`."""
        if (
            not torch.compiler.is_compiling()
            and addresses_of(gdn.in_proj_qkvz, gdn.in_proj_ba) != self.places
        ):
            skipped(HOOK, "a projection's parameter has been replaced, so the merged weight is out of date")
            return None
        each = 2 if self.quantises and isinstance(x, Tensor) else 1
        fired(HOOK, site=self.format, layers=self.tally.layers, launches_saved=each * self.tally.layers)
        both, (wide, narrow) = self.gemm(x if quantised is None else quantised), self.widths
        return both[:, :wide], both[:, wide : wide + narrow]


@dataclass
class Beside:
    format: str
    wide: Gemm
    tally: Tally

    def project(self, gdn: Any, x: Any, quantised: Input | None) -> tuple[Tensor, Tensor] | None:
        tokens = x.size(0)
        if tokens > MOST_TOKENS_BESIDE or not self.wide.takes(tokens):
            return None
        fired(HOOK, site=self.format, layers=self.tally.layers, launches_saved=0)
        return narrow.narrow_gemm_beside(
            lambda: gdn.in_proj_qkvz(x if quantised is None else quantised)[0],
            x if isinstance(x, Tensor) else x.plain,
            gdn.in_proj_ba.weight,
        )
