"""FP8 weights, as checkpoints store them, times a few tokens of FP8 activations."""

import torch
from torch import Tensor

from radiance_kernels.common.launch import for_tma
from radiance_kernels.common.registry import define_op
from radiance_kernels.common.support import is_hopper

MOST_TOKENS = 64
TOKEN_BUCKETS = (1, 9, 17, 33)  # one token count for each variant


def fp8_gemm(
    q: Tensor,
    scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """`(q * scale) @ (weight * weight_scale).T + bias`. Each scale has one entry, or one for each row."""
    return _op(q, scale, weight, weight_scale, bias, dtype)


def fp8_gemm_reference(
    q: Tensor,
    scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """The torch twin of `fp8_gemm`, in float64."""
    product = (q.double() * scale.reshape(-1, 1)) @ (weight.double() * weight_scale.reshape(-1, 1)).T
    return (product if bias is None else product + bias).to(dtype)


def _allocate(
    q: Tensor, scale: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    for name, codes, scales in ("q", q, scale), ("weight", weight, weight_scale):
        if codes.dtype != torch.float8_e4m3fn or codes.dim() != 2:
            raise TypeError(f"{name} must be a float8_e4m3fn matrix, not {codes.dtype} {list(codes.shape)}")
        if scales.dtype != torch.float32 or scales.numel() not in (1, len(codes)):
            found = f"{scales.dtype} {list(scales.shape)}"
            raise ValueError(f"the scale of {name} must be 1 or {len(codes)} float32 numbers, not {found}")
    if dtype not in (torch.bfloat16, torch.float16):
        raise TypeError(f"dtype must be bfloat16 or float16, not {dtype}")
    if not weight.is_contiguous() or not weight.numel() or weight.shape[1] % 16:
        raise ValueError(f"weight must be a contiguous [N, K], K a multiple of 16, not {list(weight.shape)}")
    if q.shape[1] != weight.shape[1] or len(q) > MOST_TOKENS:
        raise ValueError(f"q must be [at most {MOST_TOKENS}, {weight.shape[1]}], not {list(q.shape)}")
    if bias is not None and (bias.shape != (len(weight),) or bias.dtype != dtype):
        raise ValueError(f"bias must be {dtype} [{len(weight)}], not {bias.dtype} {list(bias.shape)}")
    if any(part is not None and part.device != q.device for part in (scale, weight, weight_scale, bias)):
        raise ValueError(f"q is on {q.device}, and so must the scales, the weight and the bias be")
    return q.new_empty((len(q), len(weight)), dtype=dtype)


def _run(
    q: Tensor, scale: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    out = _allocate(q, scale, weight, weight_scale, bias, dtype)
    if not is_hopper(q.device):
        raise ValueError(f"fp8_gemm needs a Hopper card, which {q.device} is not")
    if not len(q):
        return out
    from radiance_kernels.gemm.fp8 import hopper  # Gluon is slow to import

    q = for_tma(q)
    by_token, by_row = scale.reshape(-1).expand(len(q)), weight_scale.reshape(-1).expand(len(weight))
    with torch.cuda.device(q.get_device()):  # Triton launches on the current device
        hopper.multiply(out, q, by_token, weight, by_row, bias if bias is None else bias.contiguous())
    return out


_op = define_op(
    "fp8_gemm(Tensor q, Tensor scale, Tensor weight, Tensor weight_scale, Tensor? bias, ScalarType dtype)"
    " -> Tensor",
    _run,
    _allocate,
)
