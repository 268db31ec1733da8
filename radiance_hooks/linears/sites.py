"""A site is a producer of activations (a norm, SiLU-mul or a gate) and all the linears that read its result."""

from dataclasses import dataclass
from typing import Any

from radiance_hooks import LoadContext
from radiance_hooks.linears import describe
from radiance_hooks.linears.inputs import PLAIN, STATIC, Activation, InputFormat
from radiance_hooks.toolkit import obstacles
from radiance_hooks.toolkit.auto import why_off_on_this_card


@dataclass(frozen=True)
class Site:
    input: InputFormat
    reader: Any  # the first linear, which holds a static scale
    plain_readers: tuple[Any, ...]  # the linears for which the producer also writes 16 bits

    def connect(self) -> None:
        for linear in self.plain_readers:
            linear.register_forward_pre_hook(_take_plain)


def site_for(
    hook: str, readers: dict[str, Any], context: LoadContext, chained: tuple[InputFormat, ...] = ()
) -> Site | str:
    """How `hook` is to quantise the input of these linears, or why it must not. The first linear sets the format.

    `chained` has further formats that the hook writes, but only for a GEMM of ours that can start early.
    """
    (label, first), *others = ((name, describe(layer)) for name, layer in readers.items())
    joins_chain = first.starts_early and first.input in chained
    if not (joins_chain or first.input.dynamic):
        return first.why_no_producer(label)
    if (
        reason := unfusable(context)
        or (first.input != PLAIN and obstacles.no_fp8(context))
        or why_off_on_this_card(hook)
    ):
        return reason
    # Each linear has a static scale of its own, and where the producer writes 16 bits, all read those.
    apart = [linear.layer for _, linear in others if linear.input != first.input or first.input == STATIC]
    return Site(first.input, first.layer, () if first.input == PLAIN else tuple(apart))


def unfusable(context: LoadContext) -> str | None:
    """Why no layer of this model can take activations from our kernels."""
    return obstacles.first(context, obstacles.lora, obstacles.no_kernels)


def _take_plain(linear: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (args[0].plain,) if isinstance(args[0], Activation) else args
