"""Launches a row producer with the tiling and the features that suit the card and the token count."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from radiance_kernels.common.support import interpreting, unsupported_reason
from radiance_kernels.common.tiling import Shape, bucket_of, tile_in_parts, tile_whole_row


class Target(NamedTuple):
    ptx: bool  # inline PTX is allowed
    pdl: bool  # programmatic dependent launch, from sm_90 on

    @property
    def options(self) -> dict[str, bool]:
        """For a launch. AMD's backend rejects the keyword, even as False."""
        return {"launch_pdl": True} if self.pdl else {}


@functools.cache
def target_of(device: torch.device) -> Target:
    if reason := unsupported_reason(device):
        raise RuntimeError(f"radiance_kernels cannot run on {device}: {reason}")
    if interpreting() or torch.version.hip:
        return Target(ptx=False, pdl=False)
    return Target(ptx=True, pdl=torch.cuda.get_device_capability(device) >= (9, 0))


def for_tma(q: torch.Tensor) -> torch.Tensor:
    """`q`, or a copy if it is not contiguous and 16-byte aligned."""
    if q.is_contiguous() and not q.data_ptr() % 16:
        return q
    return q.clone(memory_format=torch.contiguous_format)


def launch(kernel: Any, q: torch.Tensor, *args: Any, shapes: tuple[Shape, ...] | None) -> None:
    """Run `kernel(q, *args, WIDTH, CHUNK, COUNT, PTX, PDL)` on a grid of tokens by parts of a row.

    `shapes` has one entry per token bucket, or is None if the parts of a row are independent.
    """
    tokens, width = q.shape
    target = target_of(q.device)
    if tokens == 0:
        return
    tiling = tile_whole_row(width, shapes[bucket_of(tokens)]) if shapes else tile_in_parts(width)
    warps = min(tiling.warps, 16) if torch.version.hip else tiling.warps  # there a warp may have 64 threads
    with torch.cuda.device(q.get_device()):  # Triton launches on the current device; -1 does nothing
        kernel[tokens, tiling.parts](
            q, *args, width, tiling.chunk, tiling.chunks, *target, num_warps=warps, **target.options
        )


@triton.jit
def await_inputs(PDL: tl.constexpr) -> None:
    """Let the next kernel start on its weights, then wait for the previous one. Before this, read only weights."""
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
