"""Argument checks that the GEMMs share."""

import torch
from torch import Tensor


def check_codes(name: str, codes: Tensor) -> None:
    if codes.dtype != torch.float8_e4m3fn or codes.dim() != 2:
        raise TypeError(f"{name} must be a float8_e4m3fn matrix, not {codes.dtype} {list(codes.shape)}")


def check_weight(weight: Tensor, multiple: int) -> None:
    check_codes("weight", weight)
    if not weight.is_contiguous() or not weight.numel() or weight.shape[1] % multiple:
        raise ValueError(
            f"weight must be a contiguous [N, K], K a multiple of {multiple}, not {list(weight.shape)}"
        )


def check_result_type(dtype: torch.dtype) -> None:
    if dtype not in (torch.bfloat16, torch.float16):
        raise TypeError(f"dtype must be bfloat16 or float16, not {dtype}")


def empty_result(
    q: Tensor, rows: int, bias: Tensor | None, dtype: torch.dtype, *others: Tensor | None
) -> Tensor:
    """Check the result's type, the bias and that all tensors are on one device, and allocate the result."""
    check_result_type(dtype)
    if bias is not None and (bias.shape != (rows,) or bias.dtype != dtype):
        raise ValueError(f"bias must be {dtype} [{rows}], not {bias.dtype} {list(bias.shape)}")
    if any(part is not None and part.device != q.device for part in (*others, bias)):
        raise ValueError(f"q is on {q.device}, and so must the scales, the weights and the bias be")
    return q.new_empty((q.shape[0], rows), dtype=dtype)
