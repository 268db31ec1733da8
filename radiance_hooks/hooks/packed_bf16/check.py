"""The check at load. It runs while the layer still has its plain weight, and raises `KernelError`."""

import torch
from torch import Tensor

from radiance_hooks import KernelError
from radiance_hooks.linears.packed_bf16 import PackedBf16Gemm
from radiance_hooks.toolkit import checks, numerics
from radiance_kernels.formats.packed_bf16 import Packed, packed_bf16_rows, unpack

_RUN = 2048  # rows that are unpacked at a time


def check_packed(gemm: PackedBf16Gemm, packed: Packed, weight: Tensor, most_tokens: int) -> None:
    """Every layer is unpacked in full. The GEMM is tried on single exceptions once for each shape."""
    checks.once("the packed BF16 GEMM", weight.shape, lambda: _check_exceptions(gemm, weight, most_tokens))
    for start in range(0, len(weight), _RUN):
        run = slice(start, start + _RUN)
        if not _same_bits(unpack(packed, run), weight[run]):
            raise KernelError("packed BF16 failed its check at load: the weights do not unpack to themselves")


def check_lookup(packed: Packed, weight: Tensor) -> None:
    def check() -> None:
        ids = torch.tensor(numerics.sample(len(weight), 16), device=weight.device)
        if not _same_bits(packed_bf16_rows(ids, packed), weight[ids]):
            raise ArithmeticError("the rows differ from the embedding's")

    checks.once("the lookup in packed BF16", weight.shape, check)


def _same_bits(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one.view(torch.int16), other.view(torch.int16))


def _check_exceptions(gemm: PackedBf16Gemm, weight: Tensor, most_tokens: int) -> None:
    """One wrong weight can hide in a sum, so each token reads a single column that is likely to hold an exception."""
    rows = torch.tensor(numerics.sample(len(weight), 128), device=weight.device)
    rows = rows[weight[rows].isfinite().all(1)]  # the others have no result to compare
    sizes = weight[rows].abs().float()
    smallest = (sizes / sizes.mean(1, keepdim=True)).nan_to_num(1).amin(0)
    for count in gemm.token_counts(most_tokens):
        columns = smallest.argsort()[torch.arange(count, device=rows.device) % gemm.depth]
        x = torch.nn.functional.one_hot(columns, gemm.depth).to(weight.dtype)
        actual, expected = gemm.run(x, None, None)[:, rows], weight[rows][:, columns].T
        if not torch.allclose(actual, expected, rtol=0, atol=torch.finfo(weight.dtype).tiny):
            raise ArithmeticError(f"with {count} tokens, it multiplies by other weights than the layer's")
