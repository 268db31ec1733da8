"""What a weight format gives the GEMMs."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from radiance_kernels.common.support import is_hopper
from radiance_kernels.gemm.plans import Plan, Table

if TYPE_CHECKING:
    from radiance_kernels.gemm.hopper import Decoder

BLOCK = 128  # the rows and columns that share a scale
STORED_TOKENS = 64  # beyond these, the libraries' GEMMs are as fast on weights that need no decoding


class Tiles(NamedTuple):
    """How plain Triton reads a matrix. `decode(source, held, start, DEPTH, DTYPE, REST)` gives one tile.

    `held` is what `begin(source, first_row, ROWS)` has returned. Rows beyond the edge may hold anything.

    A format may leave rare weights at zero, so that the loop has no branch. `find_rest(source, first_row, start, end,
    ROWS)` then gives the next step that has some, or `end`, and `decode` with `REST` gives those alone.
    """

    begin: Any
    decode: Any
    parts: tuple[Any, ...]
    scale: Tensor | None = None  # multiplies the products. It has an entry for each row, or for each block.
    dtype: torch.dtype | None = None  # in which they are formed, if not in that of the activations
    depths: tuple[int, int] = (16, 1024)  # the least and the most columns of a step
    find_rest: Any = None
    bulk: Tensor | None = None  # the part with most of the bytes, which lie in runs of rows, column by column
    run: int = 1  # rows
    in_fours: bool = False  # whether both factors go through `fragments.by_fours`

    def depth(self, wanted: int) -> int:
        return min(max(wanted, self.depths[0]), self.depths[1])


class Matrix:
    """[rows, depth] weights in one format. It holds the tensors that it was given, and checks them once."""

    NAME: ClassVar[str]
    BITS: ClassVar[int]  # of a weight, without scales
    PLANS: ClassVar[Table]
    INPUT: ClassVar[Mapping[str, Any]] = {"plain": True}  # makes a producer write what the GEMM takes
    MOST_TOKENS: ClassVar[int | None] = None  # for which the plans are meant

    def __init__(self, rows: int, depth: int, *tensors: Tensor | None) -> None:
        self.rows, self.depth = rows, depth
        self.tensors = [tensor for tensor in tensors if tensor is not None]
        self.device = self.tensors[0].device

    @staticmethod
    def made_up(rows: int, depth: int, dtype: torch.dtype, device: torch.device | str) -> tuple[Tensor, ...]:
        """Random tensors in the checkpoint's layout, for results of `dtype` that are about as large as the input."""
        raise NotImplementedError

    @classmethod
    def packed(cls, *tensors: Tensor) -> "Matrix":
        """From a checkpoint's tensors."""
        raise NotImplementedError

    def dequantise(self) -> Tensor:
        """In float64."""
        raise NotImplementedError

    def tiles(self) -> Tiles:
        raise NotImplementedError

    def decoder(self, plan: Plan) -> "Decoder":
        """It imports Gluon, which is slow to import and which other cards' builds of Triton may lack."""
        raise NotImplementedError

    def check_type(self, dtype: torch.dtype) -> None:
        """Raises if the weights do not suit results of this 16-bit type."""

    def has_pipeline(self) -> bool:
        return is_hopper(self.device)

    def can_expand(self, dtype: torch.dtype) -> bool:
        """Whether `expanded` works. For many tokens it may be faster than our kernels."""
        return False

    def expanded(self, x: Tensor, scale: Any, bias: Tensor | None) -> Tensor:
        """The product through scratch memory and torch."""
        raise NotImplementedError


class Stored(Matrix):
    """Weights that the tensor cores read as they are. `scale` is as in `Tiles`."""

    MOST_TOKENS = STORED_TOKENS

    def __init__(self, weight: Tensor, scale: Tensor | None = None) -> None:
        super().__init__(len(weight), weight.shape[1], weight, scale)
        self.weight, self.scale = weight, scale

    @classmethod
    def packed(cls, *tensors: Tensor) -> Matrix:
        return cls(*tensors)

    @property
    def scale_rows(self) -> int:
        """How many rows share a scale, or zero without scales."""
        return 0 if self.scale is None else 1 if self.scale.dim() == 1 else BLOCK

    def dequantise(self) -> Tensor:
        if self.scale is None:
            return self.weight.double()
        if self.scale_rows == 1:
            return self.weight.double() * self.scale[:, None]
        by_row = self.scale.repeat_interleave(BLOCK, 0)[: self.rows, :, None]
        return (self.weight.double().unflatten(1, (-1, BLOCK)) * by_row).flatten(1)

    def tiles(self) -> Tiles:
        tiles = Tiles(rows_from, _load, (self.weight,), self.scale, bulk=self.weight)
        return tiles._replace(depths=(BLOCK, BLOCK)) if self.scale_rows == BLOCK else tiles


@triton.jit
def rows_from(source: tl.tuple, first_row: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """A `begin` for weights that lie row by row."""
    return (tl.minimum(first_row + tl.arange(0, ROWS)[:, None], source.rows - 1),)


@triton.jit
def _load(
    source: tl.tuple,
    held: tl.tuple,
    start: tl.tensor,
    DEPTH: tl.constexpr,
    DTYPE: tl.constexpr,
    REST: tl.constexpr,
) -> tl.tensor:
    column = start + tl.arange(0, DEPTH)[None, :]
    return tl.load(
        source.parts[0] + held[0] * source.depth + column, source.whole | (column < source.depth), 0.0
    )
