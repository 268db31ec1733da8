"""A linear's GEMM: our kernel, bound to the weights at load, with vLLM's for the token counts that it leaves."""

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from radiance_hooks.engine.errors import KernelError, describe
from radiance_hooks.linears.inputs import PLAIN, InputFormat
from radiance_hooks.toolkit import checks, numerics
from radiance_kernels.common.registry import define_op
from radiance_kernels.gemm.bound import BoundGemm
from radiance_kernels.gemm.matrix import Matrix
from radiance_kernels.gemm.plans import Row

_kinds: dict[str, type["Gemm"]] = {}
_bound: "weakref.WeakValueDictionary[tuple[int, int], Gemm]" = weakref.WeakValueDictionary()


class Gemm:
    """Each call names the layer's present `weights`, and binds again if a reload has moved them.

    The activations are `q` with their `scale`, which is None if they have 16 bits.
    """

    NAME: ClassVar[str]
    MOST_TOKENS: ClassVar[int | None] = None  # beyond these, vLLM's kernel runs
    # The largest error allowed, as a share of a result's usual size. Rounding and the tensor cores' low-
    # precision sums stay under a third of it.
    LIMIT: ClassVar[float] = 0.02
    FINITE_WEIGHTS: ClassVar[bool] = True  # so a NaN anywhere in a result is the kernel's fault
    input: InputFormat = PLAIN

    def __init_subclass__(cls) -> None:
        _kinds[cls.__name__] = cls

    def __init__(
        self, weights: Sequence[Tensor], rows: int, dtype: torch.dtype, in_graphs_only: bool = False
    ) -> None:
        self.choices: Sequence[Row] | None = None
        self.rows, self.dtype, self._in_graphs_only = rows, dtype, in_graphs_only
        self._kind = type(self).__name__
        try:
            self._bind(weights)
        except Exception as error:
            raise KernelError(f"the {self.NAME} GEMM failed its check at load: {describe(error)}") from error

    def checked(
        self,
        weights: Sequence[Tensor],
        biases: Iterable[Tensor | None],
        most_tokens: int,
        choices: Sequence[Row] | None = None,
    ) -> Self:
        """Takes a race's `choices`, and compiles and checks each variant, since nothing can compile during a capture.

        Raises `KernelError`.
        """
        if choices is not None:
            self.choices = choices
            self.ours.use(choices)
        variant = (
            tuple((part.shape, part.dtype) for part in weights),
            self.rows,
            self.dtype,
            self.ours.choices,
        )
        for bias in biases:
            check = functools.partial(self.check, weights, bias, most_tokens)
            checks.once(f"the {self.NAME} GEMM", (*variant, bias is None), check)
        return self

    def takes(self, tokens: int) -> bool:
        """Whether our kernel runs a call with this many tokens, here and now."""
        if self.MOST_TOKENS is None:
            return True
        if tokens > self.MOST_TOKENS or (
            self._in_graphs_only and not torch.cuda.is_current_stream_capturing()
        ):
            return False
        choice = self.ours.choice(tokens)
        return choice.ours_us <= choice.stock_us

    def __call__(
        self, q: Tensor, scale: Tensor | None, weights: Sequence[Tensor], bias: Tensor | None
    ) -> Tensor:
        if torch.compiler.is_compiling():  # one graph serves all token counts, so an op must choose
            return _op(q, scale, list(weights), bias, self._kind, self.rows, self.dtype)
        return self.multiply(q, scale, weights, bias)

    def multiply(
        self, q: Tensor, scale: Tensor | None, weights: Sequence[Tensor], bias: Tensor | None
    ) -> Tensor:
        if not self.takes(q.shape[0]):
            return self.unbound(q, scale, weights, bias, self.rows, self.dtype)
        self.follow(weights)
        return self.run(q, scale, bias)

    def run(self, q: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
        """Our kernel on the bound weights, whatever the token count."""
        return self.ours(q, scale, bias)

    def follow(self, weights: Sequence[Tensor]) -> None:
        if [part.data_ptr() for part in weights] != self._addresses:
            self._bind(weights)

    def _bind(self, weights: Sequence[Tensor]) -> None:
        self.ours = BoundGemm(self.matrix([part.data for part in weights]), self.dtype, self.choices)
        self._addresses = [part.data_ptr() for part in weights]
        _bound[self._addresses[0], self.rows] = self

    def matrix(self, weights: Sequence[Tensor]) -> Matrix:
        raise NotImplementedError

    @classmethod
    def unbound(
        cls,
        q: Tensor,
        scale: Any,
        weights: Sequence[Tensor],
        bias: Tensor | None,
        rows: int,
        dtype: torch.dtype,
    ) -> Tensor:
        """The product for any token count, with nothing bound."""
        return cls(weights, rows, dtype).run(q, scale, bias)

    def dense(self, weights: Sequence[Tensor], rows: range) -> Tensor:
        """Up to 128 rows, starting at a multiple of 128, as float64 on the CPU."""
        raise NotImplementedError

    def test_input(self, tokens: int, device: torch.device) -> tuple[Tensor, Tensor | None]:
        """Activations of about unit size, whose scales differ enough to show a wrong index."""
        draw, depth = numerics.normal(device), self.ours.depth
        if self.input == PLAIN:
            return draw(tokens, depth).to(self.dtype), None
        groups = depth // (self.input.group_size or depth)
        scale = (1 + draw(groups, tokens).tanh() / 2).T / 64
        return (64 * draw(tokens, depth)).clamp(-448, 448).to(torch.float8_e4m3fn), scale

    def token_counts(self, most_tokens: int) -> list[int]:
        """For each variant, a count that fills its tiles."""
        most, starts = min(most_tokens, self.MOST_TOKENS or most_tokens), self.ours.token_buckets
        ends = [*(start - 1 for start in starts[1:]), starts[-1] + 31]
        return [min(end, most) for start, end in zip(starts, ends, strict=True) if start <= most]

    def check(self, weights: Sequence[Tensor], bias: Tensor | None, most_tokens: int) -> None:
        """Compares each variant of the kernel with a product of the dequantised weights."""
        dense = torch.cat([self.dense(weights, tile) for tile in numerics.tiles(self.rows, 128)])
        finite = dense.isfinite().all(1)  # the other rows have no result to compare
        rows, dense = (
            torch.tensor(numerics.sample(self.rows, 128), device="cpu")[finite].tolist(),
            dense[finite],
        )
        offset = dense.new_zeros(len(rows)) if bias is None else bias[rows].cpu().double()
        usual = dense.norm(dim=1) + offset.abs() + numerics.negligible(self.dtype)
        for count in self.token_counts(most_tokens):
            q, scale = self.test_input(count, weights[0].device)
            actual, tokens = self.run(q, scale, bias), numerics.sample(count, 16)
            expected = numerics.dequantised(q, scale)[tokens].cpu().double() @ dense.T + offset
            if rows and expected.to(self.dtype).isfinite().all():  # or the weights themselves are at fault
                numerics.compare(
                    actual[tokens][:, rows].cpu() / usual, expected / usual, self.LIMIT, usual=1, axes=(0, 1)
                )
                if self.FINITE_WEIGHTS and finite.all() and actual.isnan().any():
                    raise ArithmeticError(f"the result for {count} tokens is wrong: it holds NaN")


def _run(
    q: Tensor,
    scale: Tensor | None,
    weights: list[Tensor],
    bias: Tensor | None,
    kind: str,
    rows: int,
    dtype: torch.dtype,
) -> Tensor:
    """A compiled graph passes tensors only, so the GEMM is found by its weights' address."""
    gemm = _bound.get((weights[0].data_ptr(), rows))
    if gemm is None:
        return _kinds[kind].unbound(q, scale, weights, bias, rows, dtype)
    return gemm.multiply(q, scale, weights, bias)


_op = define_op(
    "linear(Tensor q, Tensor? scale, Tensor[] weights, Tensor? bias, str kind, int rows, ScalarType dtype) -> Tensor",
    _run,
    lambda q, scale, weights, bias, kind, rows, dtype: q.new_empty((q.shape[0], rows), dtype=dtype),
)
