"""The one layout in which every path reads INT4, NVFP4 and MXFP4 weights.

Rows come in tiles of 16. Within a tile, everything lies in the order in which a warp's threads need it (see
`gemm.wide`), so a range of whole tiles is a matrix of its own.

Codes: each 64 columns take 128 words, ordered by r, t and 16 columns. Nibble `i` of a word is the first weight
of register `i`, and nibble `i + 4` the second.

Scales and zero points: the values of rows `r` and `r + 8` form a pair. Pairs are ordered by span, r and group,
where a span is 64 columns, or one group if that is wider.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from radiance_kernels.loading.nvfp4 import E2M1

TILE_ROWS, TILE_DEPTH = 16, 64
INT4_GROUPS, NVFP4_GROUP, MXFP4_GROUP = (32, 64, 128), 16, 32
ZERO_GROUP = 32  # Zero points of wider groups are repeated, because TMA needs 128 bytes in a stage.
# tile, row half, r, 64 columns, 16 columns, column half, t, column -> tile, 64 columns, r, t, 16 columns, nibble
CODE_ORDER = (0, 3, 2, 6, 4, 7, 5, 1)


class Weights(NamedTuple):
    """N is rounded up to whole tiles. Only the FP4 formats have a `row_scale`."""

    codes: Tensor  # int32 [N, K / 8]
    scales: Tensor  # [N, K / group]. INT4: of the activations' type. FP4: bits 14 to 7 of a float16.
    zeros: Tensor | None = None  # uint8 [N, K / 64]. INT4 without them has the zero point 8.
    row_scale: Tensor | None = None  # float32 [N]

    @property
    def depth(self) -> int:
        """K, the width of the input."""
        return self.codes.shape[1] * 8

    @property
    def group(self) -> int:
        """How many columns share a scale."""
        return self.depth // self.scales.shape[1]


def check(weights: Weights, dtype: torch.dtype) -> None:
    """`dtype` is that of the activations."""
    found = [None if part is None else (part.dtype, *part.shape) for part in weights]
    rows, depth = len(weights.codes), weights.codes.shape[-1] * 8
    codes, zeros = (torch.int32, rows, depth // 8), (torch.uint8, rows, depth // (2 * ZERO_GROUP))
    int4 = [
        [codes, (dtype, rows, depth / group), zero_points, None]
        for group in INT4_GROUPS
        for zero_points in (zeros, None)
    ]
    fp4 = [
        [codes, (torch.uint8, rows, depth // group), None, (torch.float32, rows)]
        for group in (NVFP4_GROUP, MXFP4_GROUP)
    ]
    if found not in (*int4, *fp4) or rows % TILE_ROWS or depth % TILE_DEPTH or not rows * depth:
        raise ValueError(
            f"weights for {dtype} must come from pack_int4, pack_nvfp4 or pack_mxfp4, but they are {found}"
        )
    if not all(part is None or part.is_contiguous() for part in weights):
        raise ValueError("weights must be contiguous")


def dequantise(weights: Weights) -> Tensor:
    """The float64 matrix. An INT4 weight is a product in its scale's type, as vLLM and compressed-tensors form it."""
    codes, scales, zeros, row_scale = weights
    rows, depth, group = len(codes), weights.depth, weights.group
    held = split_nibbles(codes).view(rows // TILE_ROWS, depth // TILE_DEPTH, 8, 4, 4, 2, 2, 2)
    values = held.permute(*map(CODE_ORDER.index, range(8))).reshape(rows, depth).int()
    scales = _by_row(scales, group)
    if row_scale is None:
        values -= 8 if zeros is None else _by_row(split_nibbles(zeros), ZERO_GROUP).int()
        return (values.to(scales.dtype) * scales).double()
    numbers = torch.tensor([*E2M1, *(-value for value in E2M1)], dtype=torch.float64, device=codes.device)
    scales = (scales.short() << 7).view(torch.float16).double()
    return numbers[values] * 2.0**-14 * scales * row_scale[:, None]


def pairs_in_span(group: int) -> int:
    """How many pairs of scales the rows `r` and `r + 8` have in one span."""
    return max(1, TILE_DEPTH // group)


def in_pairs(values: Tensor, group: int) -> Tensor:
    """Reorder [N, K / group] as the layout keeps scales and zero points."""
    tiled = values.reshape(len(values) // TILE_ROWS, 2, 8, -1, pairs_in_span(group))
    return tiled.permute(0, 3, 2, 4, 1).reshape(values.shape)


def _by_row(pairs: Tensor, group: int) -> Tensor:
    """Undo `in_pairs`, and repeat each value for its columns."""
    tiled = pairs.view(len(pairs) // TILE_ROWS, -1, 8, pairs_in_span(group), 2)
    return tiled.permute(0, 4, 2, 1, 3).reshape(pairs.shape).repeat_interleave(group, 1)


def split_nibbles(words: Tensor) -> Tensor:
    """The nibbles of each row as uint8, lowest first."""
    pairs = words.reshape(-1).contiguous().view(torch.uint8).view(len(words), -1)
    return torch.stack((pairs & 15, pairs >> 4), -1).flatten(1)


def join_nibbles(nibbles: Tensor) -> Tensor:
    return (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).contiguous()
