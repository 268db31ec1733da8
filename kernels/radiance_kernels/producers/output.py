"""What a producer writes, and how it becomes an op."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from radiance_kernels.common.registry import define_op
from radiance_kernels.producers.quantise import empty_quantised, quantise_reference
from radiance_kernels.producers.quantise_nvfp4 import empty_nvfp4, quantise_nvfp4_reference
from radiance_kernels.producers.quantise_static import STATIC, check_scale, quantise_static_reference

_SCHEMA = (
    "int? group_size=None, int round_from=0, Tensor? scale=None, Tensor? global_scale=None, bool plain=False"
)

Prepared = tuple[list[Any], Callable[[], None]]  # `q`, its scale and any further results, and their launch


class Output(NamedTuple):
    """The keyword arguments of every producer. Without any, it writes FP8 with a scale for each token."""

    group_size: int | None = None  # FP8 with a scale for this many columns
    round_from: int = 0
    scale: Tensor | None = None  # FP8 with this one scale
    global_scale: Tensor | None = None  # NVFP4. It is the inverse of the tensor's scale.
    plain: bool = False  # the inputs' own 16 bits, with None for a scale

    @property
    def has_new_scales(self) -> bool:
        return self.scale is None and not self.plain

    @property
    def needs_whole_rows(self) -> bool:
        return self.has_new_scales and self.group_size is None and self.global_scale is None

    @property
    def constants(self) -> tuple[int, int]:
        """A kernel's `GROUP` and `ROUND_FROM`."""
        return self.group_size or (0 if self.scale is None else STATIC.value), self.round_from

    def empty(
        self, x: Tensor, size: tuple[int, int], has_nvfp4: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        self._check(x, has_nvfp4)
        if self.global_scale is not None:
            return empty_nvfp4(x, *size)
        if self.has_new_scales:
            return empty_quantised(x, *size, self.group_size)
        return x.new_empty(size, dtype=None if self.plain else torch.float8_e4m3fn), self.scale

    def written(self, y: Tensor, x: Tensor, has_nvfp4: bool = False) -> tuple[Tensor, Any]:
        """In torch, what a producer of the input `x` writes for the activation `y`."""
        self._check(x, has_nvfp4)
        if self.global_scale is not None:
            return quantise_nvfp4_reference(y, self.global_scale)
        if self.scale is not None:
            return quantise_static_reference(y, self.scale), self.scale
        return (
            (y.to(x.dtype), None) if self.plain else quantise_reference(y, self.group_size, self.round_from)
        )

    def _check(self, x: Tensor, has_nvfp4: bool) -> None:
        scales = {"scale": self.scale, "global_scale": self.global_scale}
        if sum(choice is not None for choice in (self.group_size, *scales.values())) + self.plain > 1:
            raise ValueError(
                "group_size, scale, global_scale and plain each select a scheme: give at most one"
            )
        if self.global_scale is not None and not has_nvfp4:
            raise ValueError("only gate_mul_quant writes NVFP4")
        for name, scale in scales.items():
            if scale is not None:
                check_scale(name, scale, x)


def define_producer(name: str, inputs: str, prepare: Callable[..., Prepared]) -> Callable[..., list[Any]]:
    """`prepare` takes the inputs and then an `Output`, as does the function that is returned."""

    def results(arguments: tuple[Any, ...], launches: bool) -> list[Tensor]:
        count = inputs.count(",") + 1
        output = Output(*arguments[count:])
        (q, scale, *further), launch = prepare(*arguments[:count], output)
        if launches:
            launch()
        return [q, *[scale] * output.has_new_scales, *further]  # an op may not return one of its arguments

    schema = f"{name}({inputs}, {_SCHEMA}) -> Tensor[]"
    op = define_op(schema, lambda *given: results(given, True), lambda *given: results(given, False))

    def call(*arguments: Any) -> list[Any]:
        if torch.compiler.is_compiling() or is_in_torch_dispatch_mode() or arguments[0].is_meta:
            *given, output = arguments
            q, *rest = op(*given, *output)
            return [q, *rest] if output.has_new_scales else [q, output.scale, *rest]
        found, launch = prepare(*arguments)  # prefills without a CUDA graph would wait for torch's dispatcher
        launch()
        return found

    return call
