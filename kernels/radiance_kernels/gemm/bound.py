"""A GEMM that is bound to its weights, with each plan made ready once."""

import bisect
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from radiance_kernels.common.launch import for_tma, target_of
from radiance_kernels.gemm.candidates import proposed
from radiance_kernels.gemm.matrix import Matrix
from radiance_kernels.gemm.plans import Plan, Row
from radiance_kernels.gemm.portable import Portable

Launch = Callable[[Tensor, Tensor, Tensor | None, Tensor | None], None]  # out, x, its scale and the bias


def check_result_type(matrix: Matrix, dtype: torch.dtype) -> None:
    if dtype not in (torch.bfloat16, torch.float16):
        raise TypeError(f"dtype must be bfloat16 or float16, not {dtype}")
    matrix.check_type(dtype)


class BoundGemm:
    """A call checks nothing, so the caller answers for the activations. The ops check them."""

    def __init__(
        self, matrix: Matrix, dtype: torch.dtype = torch.bfloat16, choices: Sequence[Row] | None = None
    ) -> None:
        check_result_type(matrix, dtype)
        target_of(matrix.device)  # raises if the device cannot run the kernels
        self.matrix, self.rows, self.depth, self.dtype = matrix, matrix.rows, matrix.depth, dtype
        self.use(choices or proposed(matrix, dtype))

    def use(self, choices: Sequence[Row]) -> None:
        """`choices` are sorted by token count. The last also serves all larger counts."""
        self.choices, self._limits = tuple(choices), [row.tokens for row in choices[:-1]]
        self._launches = [self._launch(row.plan) for row in choices]

    def _launch(self, plan: Plan) -> Launch:
        if not self.matrix.has_pipeline():
            return Portable(self.matrix, plan)
        from radiance_kernels.gemm import hopper  # Gluon is slow to import

        return hopper.Launch(self.matrix.decoder(plan), plan, self.depth)

    @property
    def token_buckets(self) -> tuple[int, ...]:
        """One token count for each variant: after a call with each, no other count compiles anything."""
        return 1, *(limit + 1 for limit in self._limits)

    def choice(self, tokens: int) -> Row:
        return self.choices[bisect.bisect_left(self._limits, tokens)]

    def __call__(self, x: Tensor, scale: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        """`scale` is None for 16 bits. Otherwise it has one entry, or is [tokens, 1 or blocks] with any strides."""
        tokens = len(x)
        if scale is not None and (scale.dim() != 2 or len(scale) != tokens):
            scale = scale.reshape(-1, 1).expand(tokens, 1)
        with torch.cuda.device(x.get_device()):  # Triton launches on the current device; -1 does nothing
            if self.choice(tokens).expand and self.matrix.can_expand(self.dtype):
                return self.matrix.expanded(x, scale, bias)
            out = x.new_empty((tokens, self.rows), dtype=self.dtype)
            if tokens:
                self._launches[bisect.bisect_left(self._limits, tokens)](out, for_tma(x), scale, bias)
        return out
