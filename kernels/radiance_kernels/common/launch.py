"""Launches a row producer with the tiling and the features that suit the card and the token count."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from radiance_kernels.common.support import interpreting, unsupported_reason
from radiance_kernels.common.tiling import Shape, bucket_of, tile_in_parts, tile_whole_row

RELEASE_FIRST, WAIT_FIRST = 1, 2
_WAIT_FIRST = tl.constexpr(WAIT_FIRST)
_PREFETCH = tl.constexpr(
    "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; setp.gt.and.s32 p, $2, 0, p;"
    " @p cp.async.bulk.prefetch.L2.global [$1], $2; }"
)


class Target(NamedTuple):
    ptx: bool  # inline PTX is allowed
    pdl: int  # programmatic dependent launch, from sm_90 on: 0, `RELEASE_FIRST` or `WAIT_FIRST`

    @property
    def options(self) -> dict[str, bool]:
        """For a launch. AMD's backend rejects the keyword, even as False."""
        return {"launch_pdl": True} if self.pdl else {}


@functools.cache
def target_of(device: torch.device) -> Target:
    if reason := unsupported_reason(device, fp8=False):
        raise RuntimeError(f"radiance_kernels cannot run on {device}: {reason}")
    if interpreting() or torch.version.hip:
        return Target(ptx=False, pdl=False)
    if torch.cuda.get_device_capability(device) < (9, 0):
        return Target(ptx=True, pdl=False)
    from torch._inductor import config

    # With dependent launch, Inductor's kernels read older buffers without waiting. They rely on the kernel
    # before them to have waited for its own predecessor by the time that it lets them start.
    return Target(ptx=True, pdl=WAIT_FIRST if config.triton.enable_pdl else RELEASE_FIRST)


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
    """Wait for the previous kernel, and let the next start on its weights. Before this, read only weights."""
    if PDL == _WAIT_FIRST:
        gdc_wait()
        gdc_launch_dependents()
    elif PDL:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def prefetch(start: tl.tensor, size: tl.tensor) -> None:
    """From sm_90 on, has the copy engine bring `size` bytes into L2. Both arguments are multiples of 16."""
    tl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [start.to(tl.int64), size], tl.int32, False, 1)
