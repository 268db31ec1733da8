"""The view that every weight format gives of a linear. A format without a module of its own gets this one."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from radiance_hooks import LoadContext
from radiance_hooks.binding import compat
from radiance_hooks.linears import inputs
from radiance_hooks.linears.gemm import Gemm
from radiance_hooks.linears.inputs import PER_128, PLAIN, STATIC, Input, InputFormat
from radiance_hooks.toolkit import obstacles

Joined = Callable[[Input], Tensor]


class Linear:
    ENTRY: ClassVar[str] = "apply_weights"  # the method of the kernel that multiplies

    def __init__(self, layer: Any, kernel: Any = None) -> None:
        self.layer, self.kernel = layer, kernel  # vLLM's objects

    @classmethod
    def of(cls, layer: Any, kernel: Any) -> Self | None:
        """The view, if the layer is in this format. `kernel` is None for a layer without one."""
        return None

    @property
    def format(self) -> str:
        """For messages and events."""
        return f"quantised by {type(compat.method_of(self.layer)).__name__}"

    @property
    def depth(self) -> int:
        """K on this rank. A replicated linear has no parts, and a head has another name for it."""
        sizes = (
            getattr(self.layer, name, 0)
            for name in ("input_size_per_partition", "input_size", "embedding_dim")
        )
        return next(filter(None, sizes))

    @property
    def input(self) -> InputFormat:
        """What a producer may hand to the layer, as it is now."""
        return PLAIN if self._needs_plain_input() else self._accepted()

    @property
    def starts_early(self) -> bool:
        """Whether it runs 16-bit or static FP8 input on our GEMM, which fetches weights during the previous kernel."""
        return self.input == STATIC and self.gemm is not None

    def why_no_producer(self, label: str) -> str:
        """Why no kernel of ours can quantise this layer's input, given that the input is not dynamic FP8."""
        if reason := self._needs_plain_input():
            return f"{label} {reason}"
        if (key := compat.input_quant_key(self.layer)) is not None:
            return f"{label} takes {key}, not per-token or 1x128 FP8"
        method = compat.method_of(self.layer)
        kernel = type(getattr(method, "fp8_linear", method)).__name__
        return f"{label} runs on {kernel}, which does not take quantised input"

    @property
    def gemm(self) -> Gemm | None:
        """Our GEMM, if a hook has given the layer one."""
        return getattr(self.kernel, "radiance_gemm", None)

    @property
    def weights(self) -> tuple[Tensor, ...]:
        """The layer's present parameters, as its `Gemm` takes them."""
        raise NotImplementedError

    @property
    def biases(self) -> set[Tensor | None]:
        """Those that the GEMM may be called with."""
        return {None, getattr(self.layer, "bias", None)}

    def runs_our_kernel(self, x: Input) -> bool:
        """Whether this call runs on the attached GEMM. It can be False only if the weights keep vLLM's layout."""
        gemm = self.kernel.radiance_gemm
        if gemm.MOST_TOKENS is None:
            return True
        if isinstance(x, Tensor) and x.dtype != gemm.dtype:
            return False
        return torch.compiler.is_compiling() or gemm.takes(_leading(x).numel())

    def product(self, x: Input, bias: Tensor | None) -> Tensor:
        """The layer's result on our GEMM, which must be attached."""
        gemm = self.kernel.radiance_gemm
        return gemm(*self.operands(gemm, x), self.weights, bias).view(*_leading(x), gemm.rows)

    def new_gemm(self, context: LoadContext) -> Gemm:
        """For a format whose weights keep vLLM's layout."""
        raise NotImplementedError

    def operands(self, gemm: Gemm, x: Input) -> tuple[Tensor, Tensor | None]:
        """The layer's input as the GEMM takes it."""
        if gemm.input.dynamic:
            return gemm.input.unpack(x)
        if x.dtype != gemm.dtype or x.shape[-1] != gemm.ours.depth:
            wanted = f"{gemm.dtype} [..., {gemm.ours.depth}]"
            raise ValueError(f"the {gemm.NAME} linear takes {wanted}, not {x.dtype} {list(x.shape)}")
        return x.reshape(-1, x.shape[-1]), None

    def as_expert(self) -> tuple[Tensor, Tensor | None] | None:
        """The weight as [N, K] and its scales, if the MoE kernels have a decoder for this format."""
        return None

    def can_join(self, other: "Linear") -> bool:
        """Whether one GEMM over the rows of both gives the same results."""
        return False

    def join(self, other: "Linear", context: LoadContext) -> Joined:
        """Move both layers' parameters into shared buffers, and return the GEMM over those."""
        raise NotImplementedError

    def _accepted(self) -> InputFormat:
        found = inputs.by_key(compat.input_quant_key(self.layer))
        return PLAIN if found == PER_128 and self.depth % 128 else found

    def _needs_plain_input(self) -> str | None:
        if getattr(self.layer, "input_scale_ub", None) is not None:
            return "caps its activation scales"
        return obstacles.rotation(self.layer)


def _leading(x: Input) -> torch.Size:
    return (x if isinstance(x, Tensor) else x.data).shape[:-1]


def share(linears: tuple[Linear, Linear], name: str, transposed: bool = False) -> Tensor:
    """Join both linears' parameters of this name by output row, and let them live in the result.

    Each gets a storage object of its own there, because vLLM's direct reload writes to the start of a storage.
    """

    def by_row(tensor: Tensor) -> Tensor:
        return tensor.T if transposed else tensor

    parameters = [getattr(linear.layer, name) for linear in linears]
    parts = [by_row(parameter.data) for parameter in parameters]
    joined, start = torch.cat(parts), 0
    for parameter, part in zip(parameters, parts, strict=True):
        storage = joined.untyped_storage()[start : start + part.nbytes]
        parameter.data = by_row(part.new_empty(0).set_(storage, 0, part.shape, ()))
        start += part.nbytes
    return by_row(joined)


def bind_again(*linears: Linear) -> None:
    """Call this after `share`, or the linears' own GEMMs keep the earlier weights alive."""
    for linear in linears:
        if linear.gemm is not None:
            linear.gemm.follow(linear.weights)
