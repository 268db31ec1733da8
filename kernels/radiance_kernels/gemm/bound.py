"""A GEMM that is bound to its weights, with each plan made ready once."""

import bisect
from collections.abc import Callable

import torch
from torch import Tensor

from radiance_kernels.common.launch import for_tma, target_of
from radiance_kernels.gemm.matrix import Matrix
from radiance_kernels.gemm.plans import Row
from radiance_kernels.gemm.portable import Portable

Launch = Callable[[Tensor, Tensor, Tensor | None, Tensor | None], None]  # out, x, its scale and the bias


def check_result_type(matrix: Matrix, dtype: torch.dtype) -> None:
    if dtype not in (torch.bfloat16, torch.float16):
        raise TypeError(f"dtype must be bfloat16 or float16, not {dtype}")
    matrix.check_type(dtype)


class BoundGemm:
    """A call checks nothing, so the caller answers for the activations. The ops check them."""

    def __init__(self, matrix: Matrix, dtype: torch.dtype = torch.bfloat16) -> None:
        check_result_type(matrix, dtype)
        target_of(matrix.device)  # raises if the device cannot run the kernels
        self.matrix, self.rows, self.depth, self.dtype = matrix, matrix.rows, matrix.depth, dtype
        self.use_pipeline(matrix.PLANS.rows_for(self.rows, self.depth) if matrix.has_pipeline() else ())

    def use_pipeline(self, choices: tuple[Row, ...]) -> None:
        """Without choices, the portable kernel runs."""
        self.choices, self._limits = choices, [row.tokens for row in choices[:-1]]
        if not choices:
            self._launches: list[Launch] = [Portable(self.matrix)]
            return
        from radiance_kernels.gemm import hopper  # Gluon is slow to import

        self._launches = [
            hopper.Launch(self.matrix.decoder(row.plan), row.plan, self.depth) for row in choices
        ]

    @property
    def token_buckets(self) -> tuple[int, ...]:
        """One token count for each variant: after a call with each, no other count compiles anything."""
        return (1, *(limit + 1 for limit in self._limits)) if self.choices else self.matrix.PORTABLE_BUCKETS

    def choice(self, tokens: int) -> Row | None:
        return self.choices[bisect.bisect_left(self._limits, tokens)] if self.choices else None

    def __call__(self, x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        """`scale` is None for 16 bits. Otherwise it has one entry, or is [tokens, 1 or blocks] with any strides."""
        tokens = len(x)
        if scale is not None and (scale.dim() != 2 or len(scale) != tokens):
            scale = scale.reshape(-1, 1).expand(tokens, 1)
        with torch.cuda.device(x.get_device()):  # Triton launches on the current device; -1 does nothing
            if self.matrix.EXPANDS and self.matrix.expands(tokens, self.choice(tokens), self.dtype):
                return self.matrix.expanded(x, scale, bias)
            out = x.new_empty((tokens, self.rows), dtype=self.dtype)
            if tokens:
                self._launches[bisect.bisect_left(self._limits, tokens)](out, for_tma(x), scale, bias)
        return out
