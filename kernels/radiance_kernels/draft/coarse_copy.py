"""A 2- or 4-bit copy of an output head, good enough to rank its rows. Plain torch: it is made once per load.

The rows are centred, which shifts all logits alike, and rounded in the coordinates that `basis` describes.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from radiance_kernels.draft import basis

BYTES = 128  # of a row in one block of `codes`
STEPS = {2: 0.9957, 4: 0.3352}  # the uniform step with the least squared error on a unit normal
LEADING = 16  # coordinates that can be kept in 16 bits: the narrowest product that tensor cores take
_CHUNK = 2048  # rows in fp32 at a time


class Rows(Protocol):
    """A table that need not be a tensor."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: Tensor, /) -> Tensor: ...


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
    def fill(self, table: Rows, rows: Tensor, leading: Tensor | None = None) -> None:
        """Quantise `table[rows]` in place, so that captured graphs stay valid. A negative row is absent.

        `leading`, from `empty_leading`, receives each row's first coordinates. The codes then leave those
        out, and `coarse_scores` must be given it too.
        """
        kept = 0 if leading is None else LEADING
        mean, covariance = _moments(table, rows[rows >= 0])
        self.whitener.copy_(basis.whitener_for(covariance, kept))
        del covariance
        inverse = torch.linalg.inv_ex(self.whitener.float()).inverse  # it undoes the whitener's rounding too
        for at, chunk in enumerate(_chunks(table, rows.clamp(min=0))):
            part, coordinates = slice(at * _CHUNK, (at + 1) * _CHUNK), chunk.sub_(mean) @ inverse
            _quantise(coordinates[:, kept:], kept, self.bits, self.codes[:, part], self.scales[part])
            if leading is not None:
                leading[part] = coordinates[:, :kept]
        self.scales.masked_fill_(rows < 0, float("nan"))


def empty_leading(table: Tensor, count: int) -> Tensor | None:
    """Room for the first coordinates of `count` rows, or None if the table has no others."""
    return table.new_empty(count, LEADING, dtype=torch.bfloat16) if table.shape[1] > LEADING else None


def blocks_of(width: int, bits: int) -> int:
    return -(-width * bits // (8 * BYTES))


def _moments(table: Rows, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the covariance of `table[rows]`."""
    width, count = table.shape[1], max(len(rows), 1)
    mean = rows.new_zeros(width, dtype=torch.float32)
    for chunk in _chunks(table, rows):
        mean += chunk.sum(0) / count
    covariance = mean.new_zeros(width, width)
    for chunk in _chunks(table, rows):
        covariance.addmm_(chunk.sub_(mean).T, chunk, alpha=1 / count)
    return mean, covariance


def _chunks(table: Rows, rows: Tensor) -> Iterator[Tensor]:
    """One broken row must not spoil the statistics of all the others."""
    return (table[part].float().nan_to_num_(0, 0, 0) for part in rows.split(_CHUNK))


def _quantise(rows: Tensor, first_column: int, bits: int, codes: Tensor, scales: Tensor) -> None:
    top, energy = 2**bits - 1, rows.square().sum(1)
    step = (energy / rows.shape[1]).sqrt().clamp(min=1e-30) * STEPS[bits]
    levels = (rows / step[:, None] + top / 2).round_().clamp_(0, top)
    # Not the least-squares scale, which would shrink each logit by an amount that differs from row to row.
    scales.copy_(energy / (rows * (levels - top / 2)).sum(1).clamp(min=1e-30))
    planes = 8 // bits
    spare = len(codes) * planes * BYTES - first_column - rows.shape[1]
    padded = torch.nn.functional.pad(levels.byte(), (first_column, spare))
    parts = padded.view(len(rows), len(codes), planes, BYTES).permute(2, 1, 0, 3)
    codes.zero_()
    for plane, part in enumerate(parts):
        codes |= (part << plane * bits).view(torch.int8)
