"""The weights of an MoE block, as a server holds them. The kernels read them in place."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from radiance_kernels.formats.block_fp8 import BlockFp8
from radiance_kernels.formats.fp8 import Fp8
from radiance_kernels.formats.plain import Plain
from radiance_kernels.gemm.grouped.stack import Stack
from radiance_kernels.gemm.matrix import BLOCK, Matrix

_HALVES = torch.bfloat16, torch.float16
MOST_EXPERTS = 2**13  # an expert's number shares 32 bits with its 16-bit logit


@dataclass(frozen=True)
class Routing:
    """The sizes that the kernels are compiled for."""

    experts: int
    top_k: int
    pairs: int  # how many experts run for each token
    renormalise: bool = True
    first: int = 0  # Under expert parallelism, this rank holds `count` experts from here on.
    count: int | None = None

    @property
    def held(self) -> int:
        return self.experts if self.count is None else self.count

    def on_rank(self, first: int | None, count: int) -> "Routing":
        return self if first is None else replace(self, first=first, count=count)

    @property
    def pitch(self) -> int:
        """The length of a row of logits, which has room for the shared expert's."""
        return self.experts // 16 * 16 + 16

    def groups(self, tokens: int, columns: int) -> tuple[int, int]:
        """How many groups of this many `columns` the shared expert needs, and how many all experts can."""
        shared, pairs = (self.pairs - self.top_k) * triton.cdiv(tokens, columns), tokens * self.top_k
        return shared, shared + min(pairs, self.held + pairs // columns)

    @property
    def all_experts(self) -> int:
        return triton.next_power_of_2(self.experts)

    @property
    def ranks(self) -> int:
        return triton.next_power_of_2(self.top_k)


class Router(NamedTuple):
    weight: Tensor  # [experts, hidden]
    top_k: int
    renormalise: bool = True  # whether the chosen experts' probabilities are scaled to a sum of one
    shared_gate: Tensor | None = None  # [1, hidden]. Its logit's sigmoid weighs the shared expert.
    first: int | None = None  # under expert parallelism, the first of the experts that this rank holds

    def all_rows(self) -> Tensor:
        """The weights of every logit."""
        return self.weight if self.shared_gate is None else torch.cat([self.weight, self.shared_gate])

    @property
    def sizes(self) -> Routing:
        return Routing(
            len(self.weight), self.top_k, self.top_k + (self.shared_gate is not None), self.renormalise
        )


class Experts(NamedTuple):
    """16-bit weights have no scales. FP8 has float32 ones, for each 128 x 128 block or for each row."""

    gate_up: Tensor  # [experts, 2 * width, hidden]
    down: Tensor  # [experts, hidden, width]
    gate_up_scale: Tensor | None = None  # [experts, 2 * width / 128, hidden / 128] or [experts, 2 * width, 1]
    down_scale: Tensor | None = None
    # Runs of this many rows of up and then of gate alternate. With zero, all of gate comes first.
    interleave: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        """The count of experts, the hidden size and an expert's width."""
        return self.down.shape

    @property
    def activations(self) -> torch.dtype | None:
        """The type that they must have. FP8 weights take either."""
        return None if self.scale_rows else self.down.dtype

    @property
    def tensors(self) -> list[Tensor]:
        return [part for part in self[:4] if part is not None]

    @property
    def scale_rows(self) -> int:
        """How many rows share a scale, or zero without scales."""
        return 0 if self.down_scale is None else self.down.shape[1] // self.down_scale.shape[1]

    def stacks(self, shared: "Experts | None") -> tuple[Stack, Stack]:
        (_, hidden, width), both = self.shape, (self, shared or self)
        first = [_matrix(each.gate_up, each.gate_up_scale) for each in both]
        second = [_matrix(each.down, each.down_scale) for each in both]
        return Stack(first[0], first[1], 2 * width, self.interleave), Stack(
            second[0], second[1], hidden, None
        )

    def dense(self, expert: int) -> tuple[Tensor, Tensor, Tensor]:
        """One expert's gate, up and down matrices in float64."""
        gate_up, down = (
            _matrix(weight[expert, None], None if scale is None else scale[expert, None]).dequantise()
            for weight, scale in ((self.gate_up, self.gate_up_scale), (self.down, self.down_scale))
        )
        if not self.interleave:
            return gate_up[: len(gate_up) // 2], gate_up[len(gate_up) // 2 :], down
        runs = gate_up.unflatten(0, (-1, 2, self.interleave))
        return runs[:, 1].flatten(0, 1), runs[:, 0].flatten(0, 1), down

    def flaw(self) -> str | None:
        """Why the kernels cannot read these tensors."""
        if self.gate_up.dim() != 3 or self.down.dim() != 3:
            return "the weights are not one matrix for each expert"
        count, hidden, width = self.down.shape
        if self.gate_up.shape != (count, 2 * width, hidden) or width % (self.interleave or 1):
            return f"gate_up is {list(self.gate_up.shape)}, which does not fit down's {list(self.down.shape)}"
        if hidden % 16 or width % 16:
            return f"the widths {hidden} and {width} are not both multiples of 16"
        if not all(part is None or part.is_contiguous() for part in self[:4]):
            return "the weights or scales are not contiguous"
        found = [None if part is None else part.dtype for part in self[:4]]
        if found[2:] == [None, None] and found[0] == found[1] and found[0] in _HALVES:
            return None
        if self.gate_up_scale is None or self.down_scale is None or found != _FP8_TYPES:
            return f"the weights and scales are {found}, not 16-bit, or FP8 with float32 scales"
        by_row = (count, 2 * width, 1), (count, hidden, 1)
        by_block = (count, 2 * width / BLOCK, hidden / BLOCK), (count, hidden / BLOCK, width / BLOCK)
        if (self.gate_up_scale.shape, self.down_scale.shape) not in (by_row, by_block):
            return "the scales are neither for each row nor for whole blocks of 128 x 128"
        return None

    def is_like(self, other: object) -> bool:
        """Whether one launch can run the experts of both."""
        if not isinstance(other, Experts):
            return False
        first, second = ((each.down.shape[1:], each.down.dtype, each.scale_rows) for each in (self, other))
        return first == second


_FP8_TYPES = [torch.float8_e4m3fn] * 2 + [torch.float32] * 2


def _matrix(weight: Tensor, scale: Tensor | None) -> Matrix:
    """The experts' matrices, one below the other."""
    if scale is None:
        return Plain(weight.flatten(0, 1))
    kind = Fp8 if scale.shape[1] == weight.shape[1] else BlockFp8
    return kind(weight.flatten(0, 1), scale.flatten(0, 1))
