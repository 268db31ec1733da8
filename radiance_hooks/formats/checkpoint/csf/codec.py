"""What the CSF encodings share: a base for each row, a small code for each cell, and exceptions."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

Array = NDArray[Any]
Shape = tuple[int, ...]
NUMPY_DTYPES = {"U8": "u1", "U16": "<u2", "U32": "<u4"}


class PartError(Exception):
    """One part is invalid. The caller, who knows the tensor and the file, makes a CheckpointError of it."""

    def __init__(self, part: str, problem: str) -> None:
        super().__init__(problem)
        self.part = part


class Codec(ABC):
    """One encoding. It works on batches of one shape, because a real matrix is too small to be worth a call.

    `dense` holds every part but the exceptions, each as [matrices, elements]. `records` holds all the
    exceptions end to end, and `counts` how many belong to each matrix.
    """

    name: ClassVar[str]
    parts: ClassVar[dict[str, str]]  # suffix -> safetensors dtype, with the exceptions last
    dtype: ClassVar[str] = "F8_E4M3"  # of the decoded matrix
    bits: ClassVar[int] = 4  # of a code
    weight_bytes: ClassVar[int] = 8  # of packed weight for each scale

    def needs_weight(self, shapes: Sequence[Shape]) -> bool:
        """Whether parts of these shapes leave the matrix's shape open, so that the weight must give it."""
        return False

    def shape_of_weight(self, weight: Shape) -> tuple[int, int] | None:
        """The shape of the scales of a packed weight, if it can have any."""
        if len(weight) != 2 or weight[1] % self.weight_bytes:
            return None
        return weight[0], weight[1] // self.weight_bytes

    def check_weight(self, shape: Shape, weight: Shape) -> None:
        if shape != self.shape_of_weight(weight):
            problem = f"it decodes to shape {list(shape)}, which does not fit its weight {list(weight)}"
            raise PartError(next(iter(self.parts)), problem)

    @abstractmethod
    def fits(self, rows: int, columns: int) -> bool:
        """Whether the encoding can store a matrix of this shape."""

    @abstractmethod
    def geometry(self, shapes: Sequence[Shape], weight: Shape | None) -> tuple[int, int]:
        """Check the shapes of the dense parts, and return the matrix's."""

    @abstractmethod
    def patches(self, dense: Sequence[Array], records: Array, counts: Array, shape: Shape) -> Array:
        """Check every value. Return the exceptions as int64 `position in the batch << 8 | byte`."""

    @abstractmethod
    def bases(self, dense: Sequence[Array], columns: int) -> Array:
        """Every row's base, end to end."""

    @abstractmethod
    def unpack(self, dense: Sequence[Array], out: Array, spare: Array) -> None:
        """Write the codes into `out`, uint8 [matrices, rows, columns]. `spare` is scratch of that shape."""

    @abstractmethod
    def launch(
        self, dense: Sequence["torch.Tensor"], patches: "torch.Tensor", shape: Shape
    ) -> "torch.Tensor":
        """Decode with Triton."""

    @abstractmethod
    def encode(self, matrix: Array) -> list[Array]:
        """The canonical parts of a uint8 matrix that `fits`."""

    def decode(self, dense: Sequence[Array], patches: Array, scratch: Array) -> Array:
        """Decode on the CPU. NumPy, because torch's thread pool costs more than these operations do.

        `scratch` is uint8 [2, matrices, rows, columns]. Fresh temporaries double the time, in page faults.
        """
        codes, spare = scratch
        self.unpack(dense, codes, spare)
        # Rows are so short that repeating whole words beats broadcasting.
        columns = codes.shape[-1]
        lanes = next(lanes for lanes in (8, 4, 2, 1) if columns % lanes == 0)
        words = self.bases(dense, columns).astype(f"u{lanes}")
        words *= int.from_bytes(b"\1" * lanes)
        out = words.repeat(columns // lanes).view(np.uint8).reshape(codes.shape)
        out += codes
        out.reshape(-1)[patches >> 8] = patches.astype(np.uint8)
        return out

    def check_bases(self, bases: Array) -> None:
        limit = 256 - (1 << self.bits)
        if (base := bases.max()) > limit:
            problem = f"row {bases.argmax()} has base {base}, and a base over {limit} would wrap around"
            raise PartError(next(iter(self.parts)), problem)

    def split(self, matrix: Array) -> tuple[Array, Array, Array]:
        """Bases, codes and which cells are exceptions. A row takes the lowest base that covers most of it."""
        window = 1 << self.bits
        bases = np.empty(len(matrix), np.uint8)
        for first in range(0, len(matrix), 4096):
            rows = matrix[first : first + 4096]
            low = max(0, int(rows.min()) - window + 1)  # no base outside low..high can be the best
            high = min(int(rows.max()), 256 - window)
            width = high + window - low + 1
            bins = (np.arange(len(rows)) * width + 1 - low)[:, None] + rows
            below = np.bincount(bins.ravel(), minlength=len(rows) * width).reshape(-1, width).cumsum(1)
            bases[first : first + 4096] = low + (below[:, window:] - below[:, :-window]).argmax(1)
        codes = matrix - bases[:, None]  # a byte under its base wraps around, to beyond the window
        outside = codes >= window
        codes[outside] = 0
        return bases, codes, outside


def spread_nibbles(packed: Array, out: Array, spare: Array) -> None:
    """Give each nibble a byte of its own, low one first. As uint16 every pass is contiguous, and so SIMD."""
    words, shifted = (array.reshape(-1).view("<u2").reshape(packed.shape) for array in (out, spare))
    np.copyto(words, packed)
    words |= np.multiply(words, 16, out=shifted)
    words &= 0x0F0F


def pack_nibbles(codes: Array) -> Array:
    flat = codes.reshape(-1)
    return flat[0::2] | flat[1::2] << 4
