"""The encodings that store slabs of 16 rows: 16 bases, then those rows' codes.

An exception is a uint32 of `byte << 24 | row * columns + column`, and positions strictly increase.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from radiance_hooks.formats.checkpoint.csf.codec import (
    Array,
    Codec,
    PartError,
    Shape,
    pack_nibbles,
    spread_nibbles,
)

if TYPE_CHECKING:
    import torch

SLAB = 16


class SlabCodec(Codec):
    def slab_bytes(self, columns: int) -> int:
        return SLAB * (1 + (columns * self.bits + 7) // 8)

    def fits(self, rows: int, columns: int) -> bool:
        return rows % SLAB == 0 and 0 < rows * columns <= 1 << 24

    def geometry(self, shapes: Sequence[Shape], weight: Shape | None) -> tuple[int, int]:
        (fixed,), part = shapes, next(iter(self.parts))
        if not self.needs_weight(shapes):
            shape = (fixed[0] * SLAB, (fixed[1] - SLAB) // 8) if len(fixed) == 2 else None
            expected = "is not [rows / 16, 16 + 8 * columns], with even columns and at most 2^24 cells"
        elif weight is None:
            raise PartError(part, "the weight beside it is missing, and only that gives its shape")
        else:
            shape = self.shape_of_weight(weight)
            expected = f"does not fit its weight {list(weight)}"
        if shape and self.fits(*shape):
            slabs, width = shape[0] // SLAB, self.slab_bytes(shape[1])
            if fixed in ((slabs, width), (slabs * width,)):
                return shape
        raise PartError(part, f"its shape {list(fixed)} {expected}")

    def slabs(self, dense: Sequence[Array], columns: int) -> Array:
        return dense[0].reshape(-1, self.slab_bytes(columns))

    def bases(self, dense: Sequence[Array], columns: int) -> Array:
        # Gathered as 16-byte items: NumPy is slow over rows of 16 single bytes.
        return self.slabs(dense, columns).view("V16")[:, 0].copy().view(np.uint8)

    def patches(self, dense: Sequence[Array], records: Array, counts: Array, shape: Shape) -> Array:
        self.check_bases(self.bases(dense, shape[1]))
        part, cells = list(self.parts)[-1], shape[0] * shape[1]
        positions = records & 0xFFFFFF
        if positions.max(initial=0) >= cells:
            raise PartError(part, f"position {positions.max()} is out of range for shape {list(shape)}")
        patches = (np.arange(len(counts)) * cells).repeat(counts)
        patches += positions
        if (unordered := patches[1:] <= patches[:-1]).any():
            before, after = positions[unordered.argmax() :][:2]
            raise PartError(part, f"positions must increase, but {after} follows {before}")
        patches <<= 8
        patches |= records >> 24
        return patches

    def launch(
        self, dense: Sequence["torch.Tensor"], patches: "torch.Tensor", shape: Shape
    ) -> "torch.Tensor":
        from radiance_kernels.loading.csf import csf_decode_batch

        fixed = dense[0].view(-1, shape[0] // SLAB, self.slab_bytes(shape[1]))
        return csf_decode_batch(fixed, patches, shape[1], self.bits)

    def encode(self, matrix: Array) -> list[Array]:
        bases, codes, outside = self.split(matrix)
        packed = pack_nibbles(codes) if self.bits == 4 else np.packbits(codes, axis=1, bitorder="little")
        fixed = np.hstack((bases.reshape(-1, SLAB), packed.reshape(len(matrix) // SLAB, -1)))
        return [fixed, np.flatnonzero(outside).astype("<u4") | matrix[outside].astype("<u4") << 24]


class Nvfp4Codec(SlabCodec):
    """E4M3 scales, with a nibble for each cell, low one first."""

    name = "csf"
    parts: ClassVar = {"nvfp4_csf_fixed": "U8", "nvfp4_csf_exceptions": "U32"}

    def needs_weight(self, shapes: Sequence[Shape]) -> bool:
        return len(shapes[0]) == 1

    def fits(self, rows: int, columns: int) -> bool:
        return columns % 2 == 0 and super().fits(rows, columns)

    def unpack(self, dense: Sequence[Array], out: Array, spare: Array) -> None:
        spread_nibbles(self.slabs(dense, out.shape[-1])[:, SLAB:], out, spare)


class Mxfp4Codec(SlabCodec):
    """E8M0 scales, with a bit for each cell, least significant first. Each row is padded to whole bytes."""

    name = "mxfp4_csf"
    parts: ClassVar = {"mxfp4_csf_fixed": "U8", "mxfp4_csf_exceptions": "U32"}
    dtype = "U8"
    bits = 1
    weight_bytes = 16

    def needs_weight(self, shapes: Sequence[Shape]) -> bool:
        return True

    def rows(self, dense: Sequence[Array], columns: int) -> Array:
        return self.slabs(dense, columns)[:, SLAB:].reshape(-1, (columns + 7) // 8)

    def patches(self, dense: Sequence[Array], records: Array, counts: Array, shape: Shape) -> Array:
        if (used := shape[1] % 8) and (self.rows(dense, shape[1])[:, -1] >> used).any():
            raise PartError("mxfp4_csf_fixed", f"it has codes beyond the {shape[1]} columns of its weight")
        return super().patches(dense, records, counts, shape)

    def unpack(self, dense: Sequence[Array], out: Array, spare: Array) -> None:
        columns = out.shape[-1]
        codes = np.unpackbits(self.rows(dense, columns), bitorder="little")
        out[...] = codes.reshape(*out.shape[:2], -1)[..., :columns]
