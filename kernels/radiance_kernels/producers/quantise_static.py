"""FP8 quantisation with one scale that is known beforehand."""

import torch
import triton
import triton.language as tl
from torch import Tensor

STATIC = tl.constexpr(-1)  # in place of a group's size, it tells a producer to read its one scale


def check_scale(name: str, scale: Tensor, x: Tensor) -> None:
    if scale.dtype != torch.float32 or scale.numel() != 1 or scale.device != x.device:
        raise ValueError(
            f"{name} must be one float32 on {x.device}, not {scale.dtype} {list(scale.shape)} on {scale.device}"
        )


def quantise_static_reference(y: Tensor, scale: Tensor) -> Tensor:
    """Like vLLM's, it multiplies by the inverse, and saturates."""
    return (y.float() * scale.reshape(()).reciprocal()).clamp(-448, 448).to(torch.float8_e4m3fn)


@triton.jit
def store_static(
    row_start: tl.tensor, columns: tl.tensor, chunks: tl.tuple, scale: tl.tensor, WIDTH: tl.constexpr
) -> None:
    inverse = tl.math.div_rn(1.0, scale)
    for i in tl.static_range(len(chunks)):
        at = columns + i * columns.shape[0]
        tl.store(row_start + at, tl.clamp(chunks[i] * inverse, -448.0, 448.0).to(tl.float8e4nv), at < WIDTH)
