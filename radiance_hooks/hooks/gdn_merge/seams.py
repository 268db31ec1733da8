"""The wrappers. vLLM imports their targets early, so this module imports neither vLLM nor the kernels."""

from dataclasses import dataclass
from typing import Any

import torch

from radiance_hooks.toolkit.wrapping import Args, Kwargs, Wrapped, argument


@dataclass(slots=True)
class Projected:
    """The results of both projections. It has the tensor attributes that a GDN layer reads from its input."""

    results: tuple[torch.Tensor, torch.Tensor]

    @property
    def dtype(self) -> torch.dtype:
        return self.results[0].dtype

    @property
    def device(self) -> torch.device:
        return self.results[0].device

    def size(self, dim: int) -> int:
        return self.results[0].size(dim)


def project_first(wrapped: Wrapped, gdn: Any, args: Args, kwargs: Kwargs) -> Any:
    """For `forward`, and for `forward_cuda`, which the NVIDIA classes call directly."""
    merged, x = getattr(gdn, "radiance_merged", None), argument(args, kwargs, 0, "hidden_states")
    if merged is None or isinstance(x, Projected):
        return wrapped(*args, **kwargs)
    results = merged.project(gdn, x, argument(args, kwargs, 1, "qkvz_input"))
    if results is None:
        return wrapped(*args, **kwargs)
    stream = getattr(gdn, "_ba_stream", None)
    if stream is None:
        return wrapped(Projected(results))
    gdn._ba_stream = None  # vLLM runs in_proj_ba on a side stream, which has nothing left to do in this step
    try:
        return wrapped(Projected(results))
    finally:
        gdn._ba_stream = stream


def take_columns(wrapped: Wrapped, linear: Any, args: Args, kwargs: Kwargs) -> Any:
    if args and isinstance(args[0], Projected):
        return args[0].results[linear.radiance_result], None
    return wrapped(*args, **kwargs)
