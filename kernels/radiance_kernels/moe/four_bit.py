"""Routed experts in INT4, NVFP4 and MXFP4. Those of a projection form one matrix, one expert below the other."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from radiance_kernels.formats.w4a16 import UnpackableError, Weights, dequantise, layout, matrix_of
from radiance_kernels.gemm.grouped.stack import RUN, Stack

_TOGETHER = 8  # experts, while packing


class FourBitExperts(NamedTuple):
    gate_up: Weights  # experts * 2 * width rows
    down: Weights  # experts * hidden rows
    activations: torch.dtype

    @property
    def shape(self) -> tuple[int, int, int]:
        """The count of experts, the hidden size and an expert's width."""
        return len(self.down.codes) // self.gate_up.depth, self.gate_up.depth, self.down.depth

    @property
    def tensors(self) -> list[Tensor]:
        return [part for part in (*self.gate_up, *self.down) if part is not None]

    def stacks(self, shared: object = None) -> tuple[Stack, Stack]:
        (_, hidden, width), gate_up, down = self.shape, matrix_of(self.gate_up), matrix_of(self.down)
        return Stack(gate_up, gate_up, 2 * width, RUN), Stack(down, down, hidden, None)

    def dense(self, expert: int) -> tuple[Tensor, Tensor, Tensor]:
        """One expert's gate, up and down matrices in float64."""
        gate_up, down = (
            dequantise(
                Weights._make(part if part is None else part.chunk(self.shape[0])[expert] for part in of)
            )
            for of in (self.gate_up, self.down)
        )
        gate, up = gate_up.unflatten(0, (-1, 2, RUN)).unbind(1)
        return gate.flatten(0, 1), up.flatten(0, 1), down

    def flaw(self) -> str | None:
        """Why the kernels cannot read these tensors."""
        try:
            for weights in self.gate_up, self.down:
                layout.check(weights, self.activations)
        except ValueError as error:
            return str(error)
        (count, hidden, width), rows = self.shape, (len(self.gate_up.codes), len(self.down.codes))
        if rows != (count * 2 * width, count * hidden):
            return (
                f"{rows[0]} rows of gate_up and {rows[1]} of down do not fit the widths {hidden} and {width}"
            )
        return None


def pack_experts(
    pack: Callable[..., Weights],
    gate_up: Sequence[Tensor],
    down: Sequence[Tensor],
    activations: torch.dtype,
    convert: Callable[..., Sequence[Tensor]] = lambda *parts: parts,
) -> FourBitExperts:
    """`gate_up` and `down` are arguments of `pack`, each with a leading axis of experts. All of gate comes first.

    If they are in another form, `convert` makes those arguments from the tensors of a few experts.
    """

    def pack_down(*parts: Tensor) -> Weights:
        return pack(*(part.flatten(0, 1) for part in convert(*parts)))

    def pack_gate_up(*parts: Tensor) -> Weights:
        converted, width = convert(*parts), packed_down.depth
        if converted[0].shape[1] != 2 * width:
            raise UnpackableError("its experts do not have a gate and an up projection")
        return pack(
            *(part.unflatten(1, (2, width // RUN, -1)).transpose(1, 2).flatten(0, 3) for part in converted)
        )

    packed_down = _few_at_a_time(pack_down, down)
    return FourBitExperts(_few_at_a_time(pack_gate_up, gate_up), packed_down, activations)


def _few_at_a_time(pack: Callable[..., Weights], parts: Sequence[Tensor]) -> Weights:
    """Beside the result, only the temporaries of a few experts take memory."""
    count, whole = len(parts[0]), list[Any]()
    for first in range(0, count, _TOGETHER):
        packed, few = (
            pack(*(part[first : first + _TOGETHER] for part in parts)),
            min(_TOGETHER, count - first),
        )
        some = [part if part is None else part.unflatten(0, (few, -1)) for part in packed]
        whole = whole or [part if part is None else part.new_empty((count, *part.shape[1:])) for part in some]
        for place, part in zip(whole, some, strict=True):
            if part is not None:
                place[first : first + few] = part
    return Weights._make(part if part is None else part.flatten(0, 1) for part in whole)
