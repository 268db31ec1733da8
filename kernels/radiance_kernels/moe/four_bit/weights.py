"""All experts of a projection form one matrix in the layout of `gemm.w4a16`, one expert below the other."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from radiance_kernels.gemm.w4a16 import UnpackableError, Weights, dequantise, layout

RUN = 32  # rows of gate and then of up take turns, so that one tile gives finished activations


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
    pack: Callable[..., Weights], gate_up: Sequence[Tensor], down: Sequence[Tensor], activations: torch.dtype
) -> FourBitExperts:
    """`gate_up` and `down` are arguments of `pack`, each with a leading axis of experts. All of gate comes first."""
    packed_down = pack(*(part.flatten(0, 1) for part in down))
    if gate_up[0].shape[1] != 2 * packed_down.depth:
        raise UnpackableError("its experts do not have a gate and an up projection")
    runs = packed_down.depth // RUN
    in_turns = [part.unflatten(1, (2, runs, -1)).transpose(1, 2).flatten(0, 3) for part in gate_up]
    return FourBitExperts(pack(*in_turns), packed_down, activations)
