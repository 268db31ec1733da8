"""A site is a producer of activations (a norm, SiLU-mul or a gate) and all the linears that read its result."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import radiance_kernels
from radiance_hooks import LoadContext
from radiance_hooks.linears import describe
from radiance_hooks.linears.inputs import Activation, InputFormat
from radiance_hooks.toolkit import checks, obstacles
from radiance_hooks.toolkit.auto import unmeasured
from radiance_kernels import reference
from radiance_kernels.common.support import interpreting

_LIMIT = 0.04  # Where a scale rounds the other way, so do some FP8 codes, which moves a row by up to 3%.
Draw = Callable[..., Tensor]


@dataclass(frozen=True)
class Site:
    input: InputFormat
    plain_readers: tuple[Any, ...]  # the linears for which the producer also writes 16 bits

    def connect(self) -> None:
        for linear in self.plain_readers:
            linear.register_forward_pre_hook(_take_plain)


def site_for(hook: str, readers: dict[str, Any], context: LoadContext) -> Site | str:
    """How `hook` is to quantise for these linears, of which the first decides, or why it must not."""
    (label, first), *others = ((name, describe(layer)) for name, layer in readers.items())
    if not first.input.dynamic:
        return first.why_no_producer(label)
    if reason := unfusable(context) or unmeasured(hook):
        return reason
    return Site(first.input, tuple(linear.layer for _, linear in others if linear.input != first.input))


def unfusable(context: LoadContext) -> str | None:
    """Why no layer of this model can take activations from our kernels."""
    return obstacles.first(context, obstacles.lora, obstacles.no_kernels)


def check_producer(
    name: str,
    written: InputFormat,
    context: LoadContext,
    sizes: tuple[object, ...],
    arguments: Callable[[Draw, int], tuple[Any, ...]],
) -> None:
    """Compare a producer with its twin. `arguments(draw, tokens)` makes inputs of the `sizes` that the layer has."""
    dtype, draw = context.model_config.dtype, checks.normal(context.vllm_config.device_config.device)

    def check() -> None:
        # The interpreter compiles no variants, and takes its time over each token.
        for tokens in [3] if interpreting() else [start + 2 for start in radiance_kernels.TOKEN_BUCKETS]:
            given = arguments(lambda *shape: draw(*shape).to(dtype), tokens)
            actual, expected = (
                getattr(module, name)(*given, **written.options) for module in (radiance_kernels, reference)
            )
            checks.compare(dequantised(*actual[:2]), dequantised(*expected[:2]), _LIMIT)
            for pair in zip(actual[2:], expected[2:], strict=True):
                checks.compare(*pair, 0.01)

    checks.once(name, (written, dtype, sizes), check)


def dequantised(q: Tensor, scale: Tensor) -> Tensor:
    return (q.to(torch.float32).unflatten(1, (scale.shape[1], -1)) * scale[:, :, None]).flatten(1)


def _take_plain(linear: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (args[0].plain,) if isinstance(args[0], Activation) else args
