"""The check at load. It runs while the layer still has its plain weight, and raises `KernelError`."""

from collections.abc import Iterable

import torch
from torch import Tensor

from radiance_hooks import KernelError
from radiance_hooks.linears.packed_bf16 import PackedBf16Gemm
from radiance_hooks.toolkit import checks
from radiance_kernels.gemm.packed_bf16 import Packed, packed_bf16_rows, unpack

_LIMIT = 0.01  # of a result's usual size. Rounding it to BF16 stays under a third of that.
_RUN = 2048  # rows that are unpacked at a time


def checked_gemm(
    packed: Packed, weight: Tensor, biases: Iterable[Tensor | None], most_tokens: int
) -> PackedBf16Gemm:
    """Every layer is unpacked in full. The GEMM's variants are compiled and checked once for each shape."""
    for bias in biases:
        checks.once(
            "the packed BF16 GEMM",
            (weight.shape, bias is None),
            lambda: _check_gemm(packed, weight, bias, most_tokens),  # noqa: B023
        )
    for start in range(0, len(weight), _RUN):
        rows = slice(start, start + _RUN)
        if not _same_bits(unpack(packed, rows), weight[rows]):
            raise KernelError("packed BF16 failed its check at load: the weights do not unpack to themselves")
    return PackedBf16Gemm(packed)


def check_lookup(packed: Packed, weight: Tensor) -> None:
    def check() -> None:
        ids = torch.tensor(checks.sample(len(weight), 16), device=weight.device)
        if not _same_bits(packed_bf16_rows(ids, packed), weight[ids]):
            raise ArithmeticError("the rows differ from the embedding's")

    checks.once("the lookup in packed BF16", weight.shape, check)


def _same_bits(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one.view(torch.int16), other.view(torch.int16))


def _check_gemm(packed: Packed, weight: Tensor, bias: Tensor | None, most_tokens: int) -> None:
    """A row with an infinity or a NaN has no result to compare."""
    unpack(packed, slice(0, _RUN))  # so that a failure to compile it is reported as this check's
    gemm, draw = PackedBf16Gemm(packed), checks.normal(weight.device)
    rows = torch.tensor(checks.sample(len(weight), 128), device=weight.device)
    rows = rows[weight[rows].isfinite().all(1)]
    dense = weight[rows].cpu().double()
    offset = dense.new_zeros(len(rows)) if bias is None else bias[rows].cpu().double()
    usual = dense.norm(dim=1) + offset.abs() + 1e3 * torch.finfo(weight.dtype).tiny
    for count in gemm.token_counts(most_tokens):
        x, tokens = draw(count, packed.depth).to(weight.dtype), checks.sample(count, 16)
        expected = x[tokens].cpu().double() @ dense.T + offset
        actual = gemm.apply(x, packed.data, bias)[tokens][:, rows].cpu()
        checks.compare(actual / usual, expected / usual, _LIMIT, usual=1, axes=(0, 1))
        if bias is None:
            _check_exceptions(gemm, packed, weight, rows, count)


def _check_exceptions(gemm: PackedBf16Gemm, packed: Packed, weight: Tensor, rows: Tensor, count: int) -> None:
    """One wrong weight can hide in a sum, so each token reads a single column that is likely to hold an exception."""
    sizes = weight[rows].abs().float()
    smallest = (sizes / sizes.mean(1, keepdim=True)).nan_to_num(1).amin(0)
    columns = smallest.argsort()[torch.arange(count, device=rows.device) % packed.depth]
    x = torch.nn.functional.one_hot(columns, packed.depth).to(weight.dtype)
    actual, expected = gemm.apply(x, packed.data, None)[:, rows], weight[rows][:, columns].T
    if not torch.allclose(actual, expected, rtol=0, atol=torch.finfo(weight.dtype).tiny):
        raise ArithmeticError(f"with {count} tokens, it multiplies by other weights than the layer's")
