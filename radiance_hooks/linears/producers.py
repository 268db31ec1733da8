"""The check at load for the kernels that produce a linear's input."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import radiance_kernels
from radiance_hooks import LoadContext
from radiance_hooks.linears.inputs import PLAIN, InputFormat
from radiance_hooks.toolkit import checks, numerics
from radiance_kernels import reference
from radiance_kernels.common.support import interpreting

_LIMIT = 0.04  # Where a scale rounds the other way, so do some FP8 codes, which moves a row by up to 3%.
Draw = Callable[..., Tensor]


def check_producer(
    name: str,
    written: InputFormat,
    context: LoadContext,
    sizes: tuple[object, ...],
    arguments: Callable[[Draw, int], tuple[Any, ...]],
    **options: Any,
) -> None:
    """Compare a producer with its twin. `arguments(draw, tokens)` makes inputs of the `sizes` that the layer has."""
    dtype, draw = context.model_config.dtype, numerics.normal(context.vllm_config.device_config.device)
    reader = SimpleNamespace(input_scale=draw(1).new_full((), 1 / 32))

    def results(module: Any, given: tuple[Any, ...]) -> tuple[Tensor, ...]:
        """The activation, and then whatever else the producer writes."""
        q, scale, *rest = getattr(module, name)(*given, **written.options(reader), **options)
        return numerics.dequantised(q, scale) if written.dynamic else q.float(), *rest

    def check() -> None:
        # The interpreter compiles no variants, and takes its time over each token.
        for tokens in [3] if interpreting() else [start + 2 for start in radiance_kernels.TOKEN_BUCKETS]:
            given = arguments(lambda *shape: draw(*shape).to(dtype), tokens)
            pairs = zip(results(radiance_kernels, given), results(reference, given), strict=True)
            for at, pair in enumerate(pairs):
                numerics.compare(*pair, _LIMIT if written != PLAIN and at == 0 else 0.01)

    checks.once(name, (written, dtype, sizes, *options.items()), check)


def check_norm(norm: Any, offset: int, context: LoadContext) -> None:
    """Compares vLLM's norm with our kernels' torch twin. Calling its Gemma norm directly would compile it."""

    def check() -> None:
        draw, width = numerics.normal(norm.weight.device), len(norm.weight)
        x, residual = (draw(3, width).to(context.model_config.dtype) for _ in range(2))
        with checks.tentatively(norm):
            norm.weight.data = (draw(width) / 4).to(norm.weight.dtype)
            inputs = x, residual, norm.weight, norm.variance_epsilon
            actual = reference.add_rms_quant(*inputs, offset=offset, plain=True)[::2]
            given = x.clone(), residual.clone()
            vars(norm)["reduce_inputs"] = False  # no rank may wait for another while the model loads
            expected = norm.forward_fused(*given, None)[1:] if offset else norm(*given)
        with checks.beside(type(norm).__name__):
            for pair in zip(actual, expected, strict=True):
                numerics.compare(*pair, 0.01)

    if hasattr(norm, "forward_fused") or not offset:
        checks.once("the add + RMSNorm", checks.build_of(norm), check)


def check_convolution(conv: Any, written: InputFormat, context: LoadContext) -> None:
    """Compares both our kernel and vLLM's module for DFlash2's convolution with the torch twin."""
    taps, width = conv.base_kernel.shape[1:]

    def arguments(draw: Draw, tokens: int) -> tuple[Any, ...]:
        return (
            draw(tokens, width),
            draw(tokens, 2, taps, conv.num_groups)[:, 1],
            draw(taps, width),
            conv.block_size,
        )

    def check() -> None:
        draw = numerics.normal(conv.base_kernel.device)
        x, delta, base, block = arguments(
            lambda *shape: draw(*shape).to(conv.base_kernel.dtype), 2 * conv.block_size
        )
        with checks.tentatively(conv), checks.beside(type(conv).__name__):
            conv.base_kernel.data = torch.stack((-base, base))
            ours, _ = reference.grouped_conv_quant(x, delta, base, block, plain=True)
            numerics.compare(ours, conv._convolve(x, delta, 1), 0.01)

    sizes = taps, width, conv.num_groups, conv.block_size
    for each in {written, PLAIN}:
        check_producer("grouped_conv_quant", each, context, sizes, arguments)
    checks.once("the grouped convolution", (type(conv).__qualname__, sizes), check)


def check_quantiser(written: InputFormat, width: int, context: LoadContext) -> None:
    """For a linear that may have no producer, and then quantises its own input."""
    check_producer("gate_mul_quant", written, context, (width, None), lambda draw, m: (draw(m, width), None))
