"""INT4, NVFP4 and MXFP4 weights times 16-bit activations, as an op."""

from torch import Tensor

from radiance_kernels.formats.w4a16 import Weights, matrix_of, pack_int4, pack_nvfp4
from radiance_kernels.gemm.ops import define_gemm, gemm_reference

__all__ = ["pack_int4", "pack_nvfp4", "w4a16_gemm", "w4a16_gemm_reference"]


def w4a16_gemm(x: Tensor, weights: Weights, bias: Tensor | None = None, *, rows: int | None = None) -> Tensor:
    """`x @ weights.T + bias`, as [M, N] in the type of `x`. `rows` gives N where packing has padded it."""
    return _op(x, None, bias, x.dtype, rows, *weights)


def w4a16_gemm_reference(
    x: Tensor, weights: Weights, bias: Tensor | None = None, *, rows: int | None = None
) -> Tensor:
    """The torch twin of `w4a16_gemm`, in float64."""
    return gemm_reference(matrix_of(weights, rows), x, None, bias).to(x.dtype)


_op = define_gemm(
    "w4a16_gemm",
    "int? rows, Tensor codes, Tensor scales, Tensor? zeros, Tensor? row_scale",
    lambda rows, *parts: matrix_of(Weights(*parts), rows),
)
