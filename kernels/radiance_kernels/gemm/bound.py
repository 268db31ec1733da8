"""A GEMM that is bound to its weights: they are checked, and each plan is made ready, once."""

import bisect
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from radiance_kernels.common.launch import for_tma, target_of
from radiance_kernels.gemm.checks import check_result_type
from radiance_kernels.gemm.plans import Plan, Row, Table

if TYPE_CHECKING:
    from radiance_kernels.gemm.hopper import Decoder, Launch


class BoundGemm:
    """A call checks nothing, so the caller answers for the activations. The ops check them."""

    PLANS: ClassVar[Table]
    PORTABLE_BUCKETS: ClassVar[tuple[int, ...]] = (1, 17)

    def __init__(self, rows: int, depth: int, dtype: torch.dtype, device: torch.device) -> None:
        check_result_type(dtype)
        target_of(device)  # raises if the device cannot run the kernels
        self.rows, self.depth, self.dtype = rows, depth, dtype
        self.choices: tuple[Row, ...] = ()  # none on the portable path
        self._launches: list[Launch] = []
        self._limits: list[int] = []

    def use_pipeline(self, choices: tuple[Row, ...]) -> None:
        from radiance_kernels.gemm.hopper import Launch  # Gluon is slow to import

        self.choices, self._limits = choices, [row.tokens for row in choices[:-1]]
        self._launches = [Launch(self._decoder(row.plan), row.plan, self.depth) for row in choices]

    @property
    def token_buckets(self) -> tuple[int, ...]:
        """One token count for each variant: after a call with each, no other count compiles anything."""
        return (1, *(limit + 1 for limit in self._limits)) if self.choices else self.PORTABLE_BUCKETS

    def choice(self, tokens: int) -> Row | None:
        return self.choices[bisect.bisect_left(self._limits, tokens)] if self.choices else None

    def __call__(self, q: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
        """`scale` is [tokens, 1 or blocks], with any strides."""
        return self._multiply(q, scale, bias)

    def _multiply(self, q: Tensor, scale: Any, bias: Tensor | None) -> Tensor:
        out = q.new_empty((len(q), self.rows), dtype=self.dtype)
        if len(q):
            run = (
                self._launches[bisect.bisect_left(self._limits, len(q))] if self._launches else self._portable
            )
            with torch.cuda.device(q.get_device()):  # Triton launches on the current device; -1 does nothing
                run(out, for_tma(q), scale, bias)
        return out

    def _decoder(self, plan: Plan) -> "Decoder":
        raise NotImplementedError

    def _portable(self, out: Tensor, q: Tensor, scale: Tensor, bias: Tensor | None) -> None:
        raise NotImplementedError


class WideGemm(BoundGemm):
    """For activations of 16 bits, which have no scale and are of the result's type."""

    def __call__(self, x: Tensor, bias: Tensor | None = None) -> Tensor:  # type: ignore[override]
        return self._multiply(x, None, bias)
