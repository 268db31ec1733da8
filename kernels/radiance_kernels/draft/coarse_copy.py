"""A 2- or 4-bit copy of an output head, good enough to rank its rows. Plain torch: it is made once per load.

The rows are centred, which shifts all logits alike, and whitened. Hidden states are largest in the directions
where the rows differ least, so without whitening the rounding error swamps the gaps between logits.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

BYTES = 128  # of a row in one block of `codes`
STEPS = {2: 0.9957, 4: 0.3352}  # the uniform step with the least squared error on a unit normal
_DAMPING = 0.01  # of the mean variance: it keeps the covariance invertible
_CHUNK = 2048  # rows in fp32 at a time


class CoarseCopy(NamedTuple):
    """Byte j of block b holds the columns `(b * 8 / bits + p) * 128 + j`, with p = 0 in its lowest bits."""

    codes: Tensor  # int8 [blocks, R, 128]
    scales: Tensor  # fp32 [R]; NaN marks a row that is absent
    whitener: Tensor  # [K, K] in the head's dtype: `linear(hidden, whitener)` is what the codes multiply
    bits: int

    @classmethod
    def empty(cls, table: Tensor, count: int, bits: int) -> "CoarseCopy":
        """Room for `count` rows of `table`."""
        if bits not in STEPS:
            raise ValueError(f"bits must be 2 or 4, not {bits}")
        width = table.shape[1]
        codes = table.new_empty(blocks_of(width, bits), count, BYTES, dtype=torch.int8)
        return cls(codes, table.new_empty(count, dtype=torch.float32), table.new_empty(width, width), bits)

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes + self.whitener.nbytes

    @torch.no_grad()
    def fill(self, table: Tensor, rows: Tensor) -> None:
        """Quantise `table[rows]` in place, so that captured graphs stay valid. A negative row is absent."""
        present = rows[rows >= 0]
        mean, count = self.scales.new_zeros(table.shape[1]), max(len(present), 1)
        for chunk in _chunks(table, present):
            mean += chunk.sum(0) / count
        inverse = self._whiten(_chunks(table, present), mean, count)
        pieces = self.codes.split(_CHUNK, 1), self.scales.split(_CHUNK), _chunks(table, rows.clamp(min=0))
        for codes, scales, chunk in zip(*pieces, strict=True):
            _quantise(chunk.sub_(mean) @ inverse, self.bits, codes, scales)
        self.scales.masked_fill_(rows < 0, float("nan"))

    def _whiten(self, chunks: Iterator[Tensor], mean: Tensor, count: int) -> Tensor:
        """Set the whitener to the Cholesky factor of the rows' covariance, and return its inverse."""
        covariance = mean.new_zeros(len(mean), len(mean))
        for chunk in chunks:
            covariance.addmm_(chunk.sub_(mean).T, chunk, alpha=1 / count)
        covariance.diagonal().add_(_DAMPING * covariance.diagonal().mean() + 1e-12)
        self.whitener.copy_(torch.linalg.cholesky_ex(covariance, upper=True).L)
        identity = covariance.zero_().fill_diagonal_(1)
        return torch.linalg.solve_triangular(self.whitener.float(), identity, upper=True)


def blocks_of(width: int, bits: int) -> int:
    return -(-width * bits // (8 * BYTES))


def _chunks(table: Tensor, rows: Tensor) -> Iterator[Tensor]:
    """One broken row must not spoil the statistics of all the others."""
    return (table[part].float().nan_to_num_(0, 0, 0) for part in rows.split(_CHUNK))


def _quantise(rows: Tensor, bits: int, codes: Tensor, scales: Tensor) -> None:
    top, energy = 2**bits - 1, rows.square().sum(1)
    step = (energy / rows.shape[1]).sqrt().clamp(min=1e-30) * STEPS[bits]
    levels = (rows / step[:, None] + top / 2).round_().clamp_(0, top)
    # Not the least-squares scale, which would shrink each logit by an amount that differs from row to row.
    scales.copy_(energy / (rows * (levels - top / 2)).sum(1).clamp(min=1e-30))
    planes = 8 // bits
    padded = torch.nn.functional.pad(levels.byte(), (0, len(codes) * planes * BYTES - rows.shape[1]))
    parts = padded.view(len(rows), len(codes), planes, BYTES).permute(2, 1, 0, 3)
    codes.zero_()
    for plane, part in enumerate(parts):
        codes |= (part << plane * bits).view(torch.int8)
