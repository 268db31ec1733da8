"""A site is a producer of activations (a norm, SiLU-mul or a gate) and all the linears that read its result."""

from dataclasses import dataclass
from typing import Any

from radiance_hooks import LoadContext
from radiance_hooks.linears import describe
from radiance_hooks.linears.inputs import PLAIN, Activation, InputFormat
from radiance_hooks.toolkit import compat, obstacles
from radiance_hooks.toolkit.auto import unmeasured


@dataclass(frozen=True)
class Site:
    input: InputFormat
    plain_readers: tuple[Any, ...]  # the linears for which the producer also writes 16 bits

    def connect(self) -> None:
        for linear in self.plain_readers:
            linear.register_forward_pre_hook(_take_plain)


def site_for(hook: str, readers: dict[str, Any], context: LoadContext, or_plain: bool = False) -> Site | str:
    """How `hook` is to quantise for these linears, of which the first decides, or why it must not.

    `or_plain` says that the hook can also write 16 bits alone. In a compiled model, Inductor does that.
    """
    (label, first), *others = ((name, describe(layer)) for name, layer in readers.items())
    if or_plain and first.starts_early and not compat.is_compiled(context.model):
        return unfusable(context) or unmeasured(hook) or Site(PLAIN, ())
    if not first.input.dynamic:
        return first.why_no_producer(label)
    if reason := unfusable(context) or unmeasured(hook):
        return reason
    return Site(first.input, tuple(linear.layer for _, linear in others if linear.input != first.input))


def unfusable(context: LoadContext) -> str | None:
    """Why no layer of this model can take activations from our kernels."""
    return obstacles.first(context, obstacles.lora, obstacles.no_kernels)


def _take_plain(linear: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (args[0].plain,) if isinstance(args[0], Activation) else args
