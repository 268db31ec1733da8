"""Argument checks that the fused producers share."""

import torch
from torch import Tensor


def check_activation(name: str, tensor: Tensor, *, heads: bool = False) -> tuple[int, int]:
    """Check an [M, K] input, or with `heads` also an [M, H, D] one, and return M and K."""
    if tensor.dtype not in (torch.bfloat16, torch.float16):
        raise TypeError(f"{name} must be bfloat16 or float16, not {tensor.dtype}")
    shape = tensor.shape
    if len(shape) == 2:
        width = shape[1]
    elif len(shape) == 3 and heads:
        width = shape[1] * shape[2]
    else:
        expected = "[tokens, width] or [tokens, heads, head_dim]" if heads else "[tokens, width]"
        raise ValueError(f"{name} must be {expected}, not {list(shape)}")
    if width == 0:
        raise ValueError(f"{name} must have at least one column, not shape {list(shape)}")
    if tensor.stride(-1) != 1 and shape[-1] != 1:
        raise ValueError(f"{name} must have a last stride of 1, not strides {tensor.stride()}")
    return shape[0], width


def check_partner(
    name: str, tensor: Tensor, x: Tensor, size: tuple[int, int], *, heads: bool = False
) -> None:
    """Check an input that is combined with `x` element by element. `size` is the M and K of `x`."""
    if check_activation(name, tensor, heads=heads) != size:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, which does not match x's {list(x.shape)}")
    if tensor.dtype != x.dtype:
        raise TypeError(f"{name} is {tensor.dtype}, but x is {x.dtype}")
    _check_device(name, tensor, x)


def check_weight(weight: Tensor, x: Tensor) -> int:
    """Check a norm's weight and return its length."""
    if weight.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise TypeError(f"weight must be bfloat16, float16 or float32, not {weight.dtype}")
    if weight.dim() != 1 or weight.shape[0] == 0 or not weight.is_contiguous():
        raise ValueError(
            f"weight must be a contiguous, non-empty vector, not shape {list(weight.shape)} "
            f"with strides {weight.stride()}"
        )
    _check_device("weight", weight, x)
    return weight.shape[0]


def _check_device(name: str, tensor: Tensor, x: Tensor) -> None:
    if tensor.device != x.device:
        raise ValueError(f"{name} is on {tensor.device}, but x is on {x.device}")
