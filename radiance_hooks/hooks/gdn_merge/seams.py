"""The wrappers. vLLM imports their targets early, so this module imports neither vLLM nor the kernels."""

from dataclasses import dataclass
from typing import Any

import torch

from radiance_hooks.toolkit.wrapping import Args, Kwargs, Wrapped, argument


@dataclass(slots=True)
class Projected:
    """The merged GEMM's result. It answers what a GDN layer asks of its input."""

    columns: torch.Tensor

    @property
    def dtype(self) -> torch.dtype:
        return self.columns.dtype

    @property
    def device(self) -> torch.device:
        return self.columns.device

    def size(self, dim: int) -> int:
        return self.columns.size(dim)


def project_first(wrapped: Wrapped, gdn: Any, args: Args, kwargs: Kwargs) -> Any:
    """For `forward`, and for `forward_cuda`, which the NVIDIA classes call directly."""
    merged, x = getattr(gdn, "radiance_merged", None), argument(args, kwargs, 0, "hidden_states")
    if merged is None or isinstance(x, Projected):
        return wrapped(*args, **kwargs)
    return wrapped(Projected(merged.project(x, argument(args, kwargs, 1, "qkvz_input"))))


def take_columns(wrapped: Wrapped, linear: Any, args: Args, kwargs: Kwargs) -> Any:
    if args and isinstance(args[0], Projected):
        start, stop = linear.radiance_columns
        return args[0].columns[:, start:stop], None
    return wrapped(*args, **kwargs)
