"""How a row producer is tiled and launched. The choice is a fixed rule: nothing is tuned at run time."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from radiance_kernels.support import interpreting, unsupported_reason

_FEW_TOKENS = 128

TOKEN_BUCKETS = (1, _FEW_TOKENS + 1)
"""One token count for each variant of a kernel: after a call with each, no other count compiles anything."""


class Target(NamedTuple):
    ptx: bool  # inline PTX is allowed
    pdl: bool  # programmatic dependent launch, from sm_90 on


class Tiling(NamedTuple):
    chunk: int  # columns in a chunk
    chunks: int  # chunks in a program
    parts: int  # programs in a row
    warps: int


@functools.cache
def target_of(device: torch.device) -> Target:
    if reason := unsupported_reason(device):
        raise RuntimeError(f"radiance_kernels cannot run on {device}: {reason}")
    if interpreting() or torch.version.hip:
        return Target(ptx=False, pdl=False)
    return Target(ptx=True, pdl=torch.cuda.get_device_capability(device) >= (9, 0))


@functools.cache
def choose_tiling(width: int, few_tokens: bool, whole_row: bool) -> Tiling:
    padded = max(triton.next_power_of_2(width), 128)
    if not whole_row:
        chunk = min(padded, 1024)
        return Tiling(chunk, 1, triton.cdiv(width, chunk), 4)
    chunk = min(padded, max(padded // 8, 1024))
    warps = min(max(chunk // (64 if few_tokens else 256), 1), 16)
    return Tiling(chunk, triton.cdiv(width, chunk), 1, warps)


def launch(kernel: Any, q: torch.Tensor, *args: Any, whole_row: bool) -> None:
    """Run `kernel(q, *args, WIDTH, CHUNK, COUNT, PTX, PDL)` on a grid of tokens by parts of a row."""
    tokens, width = q.shape
    target = target_of(q.device)
    if tokens == 0:
        return
    tiling = choose_tiling(width, tokens <= _FEW_TOKENS, whole_row)
    options = {"launch_pdl": True} if target.pdl else {}  # AMD's backend rejects the keyword
    with torch.cuda.device(q.get_device()):  # Triton launches on the current device; -1 does nothing
        kernel[tokens, tiling.parts](
            q, *args, width, tiling.chunk, tiling.chunks, *target, num_warps=tiling.warps, **options
        )


@triton.jit
def await_inputs(PDL: tl.constexpr) -> None:
    """Let the next kernel start, and wait for the previous one. Before this, read nothing but weights."""
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
