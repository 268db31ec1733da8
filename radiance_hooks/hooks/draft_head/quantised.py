"""The rows of a quantised output head. Its kernel has repacked them, so they are read through that kernel.

The logits of a hidden state with a single 1 in it are one column of the head. That holds for every weight format.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

_COLUMNS = 64  # read at a time, which bounds the temporary memory


@dataclass(frozen=True)
class QuantisedHead:
    """One rank's shard of it."""

    logits: Callable[[Tensor], Tensor]  # from [M, K] to [M, rows]
    shape: tuple[int, int]
    dtype: torch.dtype  # of the hidden states
    device: torch.device

    def __len__(self) -> int:
        return self.shape[0]

    def columns(self) -> Iterator[tuple[slice, Tensor]]:
        """Every column once: which ones, and their values as [rows, columns]."""
        every = torch.arange(self.shape[1], device=self.device)
        for start in range(0, len(every), _COLUMNS):
            part = slice(start, start + _COLUMNS)
            yield part, self.logits((every[part, None] == every).to(self.dtype)).T


class ByteRows:
    """A copy of a quantised head in int8, with a scale for each row. Indexing gives rows in fp32.

    It takes half the memory of 16 bits. Its rounding can only change a draft between two tokens that nearly tie.
    """

    def __init__(self, head: QuantisedHead) -> None:
        self._head, self.shape = head, head.shape
        self.codes = torch.empty(head.shape, dtype=torch.int8, device=head.device)
        self.scales = torch.empty(len(head), dtype=torch.float32, device=head.device)

    def __getitem__(self, rows: Tensor) -> Tensor:
        return self.codes[rows] * self.scales[rows, None]

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def fill(self) -> None:
        """In place. It reads the head twice, because a whole 16-bit copy may not fit beside the KV cache."""
        self.scales.fill_(1e-30)
        for _, values in self._head.columns():
            torch.maximum(self.scales, values.abs().amax(1).float() / 127, out=self.scales)
        for part, values in self._head.columns():
            self.codes[:, part] = (values / self.scales[:, None]).nan_to_num_().round_()
