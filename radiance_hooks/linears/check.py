"""The check of a linear at load: our product against vLLM's own module, before the layer is changed."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from radiance_hooks import LoadContext
from radiance_hooks.binding import compat
from radiance_hooks.linears.base import Linear
from radiance_hooks.linears.gemm import Gemm
from radiance_hooks.toolkit import checks, numerics

Product = Callable[[Tensor, Tensor | None], Tensor]  # of 16-bit activations and a bias
_TOKENS = 32  # From this many tokens on, vLLM runs its prefill kernels, which a server compiles anyway.


def check_gemm(
    linear: Linear,
    gemm: Gemm,
    weights: Sequence[Tensor],
    context: LoadContext,
    stock_repack: Callable[[Any], None] | None = None,
) -> None:
    """`gemm` is bound to `weights`. If it leaves larger steps to a library of vLLM's, that call is checked too."""

    def ours(x: Tensor, bias: Tensor | None) -> Tensor:
        return gemm.run(*linear.operands(gemm, x), bias)

    def library(x: Tensor, bias: Tensor | None) -> Tensor:
        return gemm.unbound(*linear.operands(gemm, x), weights, bias, gemm.rows, gemm.dtype)

    products = [ours] if gemm.MOST_TOKENS is None else [ours, library]
    check_products(f"the {gemm.NAME} GEMM", linear, products, context, stock_repack)


def check_products(
    name: str,
    linear: Linear,
    products: Sequence[Product],
    context: LoadContext,
    stock_repack: Callable[[Any], None] | None = None,
) -> None:
    """Runs for the first of all layers that are built alike. Raises `KernelError`.

    `stock_repack` is for a layer that is still loading: vLLM's kernel needs it before it can run.
    """
    layer, dtype = linear.layer, context.model_config.dtype

    def check() -> None:
        x = numerics.exact_in_fp8(_TOKENS, linear.depth, next(layer.parameters()).device).to(dtype)
        actual = [product(x, compat.bias_in_gemm(layer)) for product in products]
        with checks.as_stock(layer, linear.kernel, stock_repack):
            expected = compat.call_on_this_rank(layer, x)
        usable = expected.isfinite().all(0)  # or the weights themselves are at fault
        for result in actual if usable.any() else ():
            with checks.beside(type(linear.kernel or layer).__name__):
                numerics.compare(
                    result[:, usable], expected[:, usable], Gemm.LIMIT, usual=numerics.negligible(dtype)
                )

    checks.once(name, (checks.build_of(layer), type(linear.kernel).__name__, dtype), check)
