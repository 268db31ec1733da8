"""Makes a format's GEMM an op that checks its arguments, and gives it a torch twin."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from radiance_kernels.common.registry import define_op
from radiance_kernels.gemm.bound import BoundGemm, check_result_type
from radiance_kernels.gemm.matrix import Matrix


def define_gemm(name: str, weights: str, matrix_of: Callable[..., Matrix]) -> Callable[..., Tensor]:
    """The op takes `x, scale, bias, dtype`, and then the arguments of `matrix_of`, whose schema is `weights`."""

    def allocate(
        x: Tensor, scale: Tensor | None, bias: Tensor | None, dtype: torch.dtype, *parts: Any
    ) -> Tensor:
        return x.new_empty((x.shape[0], _checked(matrix_of(*parts), x, scale, bias, dtype).rows), dtype=dtype)

    def run(x: Tensor, scale: Tensor | None, bias: Tensor | None, dtype: torch.dtype, *parts: Any) -> Tensor:
        gemm = BoundGemm(_checked(matrix_of(*parts), x, scale, bias, dtype), dtype)
        return gemm(x, scale, bias if bias is None else bias.contiguous())

    schema = f"{name}(Tensor x, Tensor? scale, Tensor? bias, ScalarType dtype, {weights}) -> Tensor"
    return define_op(schema, run, allocate)


def gemm_reference(
    matrix: Matrix, x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """The torch twin of a call of `BoundGemm`, in float64."""
    values = x.double()
    if scale is not None:
        groups = scale.shape[1] if scale.dim() == 2 else 1
        values = (values.unflatten(1, (groups, -1)) * scale.reshape(-1, groups, 1)).flatten(1)
    product = values @ matrix.dequantise().T
    return product if bias is None else product + bias


def check_fp8(name: str, codes: Tensor) -> None:
    if codes.dtype != torch.float8_e4m3fn or codes.dim() != 2:
        raise TypeError(f"{name} must be a float8_e4m3fn matrix, not {codes.dtype} {list(codes.shape)}")


def check_fp8_weight(weight: Tensor, multiple: int) -> None:
    check_fp8("weight", weight)
    if not weight.is_contiguous() or not weight.numel() or weight.shape[1] % multiple:
        raise ValueError(
            f"weight must be a contiguous [N, K], K a multiple of {multiple}, not {list(weight.shape)}"
        )


def check_scale(name: str, scale: Tensor, rows: int, blocks: int | None = None) -> None:
    """Without `blocks`, there is one scale for the whole or one for each row."""
    fits = scale.numel() in (1, rows) if blocks is None else scale.shape == (rows, blocks)
    if scale.dtype != torch.float32 or not fits:
        wanted = f"1 or {rows} float32 numbers" if blocks is None else f"float32 [{rows}, {blocks}]"
        raise ValueError(f"the scale of {name} must be {wanted}, not {scale.dtype} {list(scale.shape)}")


def _checked(
    matrix: Matrix, x: Tensor, scale: Tensor | None, bias: Tensor | None, dtype: torch.dtype
) -> Matrix:
    check_result_type(matrix, dtype)
    name, group = "x" if scale is None else "q", matrix.INPUT.get("group_size")
    if x.shape[1:] != (matrix.depth,):
        raise ValueError(f"{name} must be [M, {matrix.depth}], not {list(x.shape)}")
    if scale is not None:
        check_fp8(name, x)
        check_scale(name, scale, x.shape[0], group and matrix.depth // group)
    if bias is not None and (bias.shape != (matrix.rows,) or bias.dtype != dtype):
        raise ValueError(f"bias must be {dtype} [{matrix.rows}], not {bias.dtype} {list(bias.shape)}")
    if any(part is not None and part.device != x.device for part in (*matrix.tensors, scale, bias)):
        raise ValueError(f"{name} is on {x.device}, and so must the scales, the weights and the bias be")
    return matrix
