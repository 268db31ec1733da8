"""MXFP4 weights as checkpoints store them, and as the Hopper GEMM reads them.

A checkpoint has codes, uint8 [N, K/2] with the low nibble first, and an E8M0 exponent for each 32 of them.

The Hopper GEMM folds each block's exponent into its codes, which makes them FP8 numbers under one scale per
row. That is exact while no block lies more than `FOLDABLE` binades below the largest of its row. Rows come in
tiles of 16, each in the order in which a warp's threads hold them, so matrices are joined by concatenation.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from radiance_kernels.loading.nvfp4 import E2M1

BLOCK = 32  # codes that share an exponent
TILE_ROWS, TILE_DEPTH = 16, 128
FOLDABLE = 11  # 6 * 2^6 is just under FP8's largest number, and 0.5 * 2^-5 its smallest normal one
_TOP_SHIFT = 6
_CHUNK_ROWS = 2048  # bounds the temporaries


class Weights(NamedTuple):
    """In the checkpoint's layout there is no `row_scale`. `pack` gives the shapes of the other."""

    codes: Tensor
    exponents: Tensor
    row_scale: Tensor | None = None

    @property
    def depth(self) -> int:
        """K, the width of the input."""
        return self.codes.shape[1] * (2 if self.row_scale is None else 8)


def check_stored(codes: Tensor, exponents: Tensor) -> None:
    if codes.dtype != torch.uint8 or codes.dim() != 2 or not codes.numel() or codes.shape[1] % (BLOCK // 2):
        raise ValueError(f"codes must be uint8 [N, K/2], K a multiple of 32, not {_describe(codes)}")
    shape = [codes.shape[0], codes.shape[1] * 2 // BLOCK]
    if exponents.dtype != torch.uint8 or list(exponents.shape) != shape:
        raise ValueError(f"exponents must be uint8 {shape}, not {_describe(exponents)}")


def check(weights: Weights) -> None:
    codes, exponents, row_scale = weights
    if row_scale is None:
        check_stored(codes, exponents)
    else:
        rows, depth = codes.shape[0], weights.depth
        found = [(part.dtype, tuple(part.shape)) for part in (codes, exponents, row_scale)]
        wanted = [
            (torch.int32, (rows, depth // 8)),
            (torch.uint8, (rows, depth // 64)),
            (torch.float32, (rows,)),
        ]
        if found != wanted or rows % TILE_ROWS or depth % TILE_DEPTH:
            raise ValueError(f"weights with a row_scale must come from pack(), but they are {found}")
    if not all(part is None or part.is_contiguous() for part in weights):
        raise ValueError("weights must be contiguous")


def unpackable(codes: Tensor, exponents: Tensor) -> str | None:
    """Why `pack` cannot hold these weights exactly, or None if it can."""
    check_stored(codes, exponents)
    if codes.shape[1] * 2 % TILE_DEPTH:
        return f"its input width is no multiple of {TILE_DEPTH}"
    return unfoldable(codes, exponents)


def unfoldable(codes: Tensor, exponents: Tensor) -> str | None:
    """Why these weights are not FP8 numbers under one scale per row, or None if they are."""
    check_stored(codes, exponents)
    if bool((exponents == 255).any()):
        return "a block's scale is NaN"
    chunks = zip(codes.split(_CHUNK_ROWS), exponents.split(_CHUNK_ROWS), strict=True)
    if bool(torch.stack([_below_top(*chunk)[0].max() for chunk in chunks]).max() > FOLDABLE):
        return f"the block scales of a row span more than {FOLDABLE} binades"
    return None


def rounded_to_span(codes: Tensor, exponents: Tensor, binades: int = FOLDABLE) -> tuple[Tensor, Tensor]:
    """The nearest weights in which no block lies more than `binades` below the largest of its row.

    Only such blocks change. A scale that is NaN becomes the largest finite one, under which results overflow.
    """
    check_stored(codes, exponents)
    sizes = torch.tensor(E2M1, dtype=torch.float32, device=codes.device)

    def round_rows(codes: Tensor, exponents: Tensor) -> tuple[Tensor, Tensor]:
        excess = _below_top(codes, exponents)[0].clamp(min=binades) - binades
        blocks, is_low = codes.unflatten(1, (-1, BLOCK // 2)).clone(), excess > 0
        nibbles = _split(blocks[is_low])
        wanted = sizes[(nibbles & 7).long()] / excess[is_low].float().exp2()[:, None]
        nearest = torch.bucketize(wanted, (sizes[1:] + sizes[:-1]) / 2)
        blocks[is_low] = _join(nearest.byte() | nibbles & 8)
        return blocks.flatten(1), exponents + excess

    chunks = zip(codes.split(_CHUNK_ROWS), exponents.clamp(max=254).split(_CHUNK_ROWS), strict=True)
    new_codes, new_exponents = zip(*(round_rows(*chunk) for chunk in chunks), strict=True)
    return torch.cat(new_codes), torch.cat(new_exponents)


def pack(codes: Tensor, exponents: Tensor) -> Weights:
    """Repack for the Hopper GEMM: int32 [N', K/8], uint8 [N', K/64] and float32 [N'].

    N' is N rounded up to a tile, with rows of zeros. Raises `ValueError` rather than round a weight.
    """
    if reason := unpackable(codes, exponents):
        raise ValueError(f"the matrix cannot be packed: {reason}")
    chunks = zip(codes.split(_CHUNK_ROWS), exponents.split(_CHUNK_ROWS), strict=True)
    return Weights(*map(torch.cat, zip(*(_pack_rows(*chunk) for chunk in chunks), strict=True)))


def dequantise(weights: Weights) -> Tensor:
    """The float64 matrix that either layout stands for."""
    check(weights)
    codes, exponents, row_scale = weights
    rows, depth = codes.shape[0], weights.depth
    if row_scale is None:
        nibbles, scales = _split(codes), (exponents.double() - 127).exp2()
    else:
        held = _split(codes.view(torch.uint8)).view(rows // 16, depth // 64, 8, 4, 2, 2, 2, 4)
        held = (held & 7) | (held & 8).view(*held.shape[:-2], 4, 2).transpose(-1, -2)
        nibbles = held.permute(0, 5, 2, 1, 4, 6, 3, 7).reshape(rows, depth)
        shifts = _split(exponents).view(rows // 16, depth // 128, 8, 2, 2, 2).permute(0, 4, 2, 1, 5, 3)
        scales = (shifts.reshape(rows, -1).double() + _TOP_SHIFT - FOLDABLE).exp2() * row_scale[:, None]
    values = torch.tensor([*E2M1, *(-value for value in E2M1)], dtype=torch.float64, device=codes.device)
    return values[nibbles.long()] * scales.repeat_interleave(BLOCK, 1)


def _pack_rows(codes: Tensor, exponents: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    padding = (0, 0, 0, -len(codes) % TILE_ROWS)
    codes, exponents = (torch.nn.functional.pad(part, padding) for part in (codes, exponents))
    rows, depth = len(codes), codes.shape[1] * 2
    # tile, upper rows, row, 64 columns, block, half of the block, thread, column
    held = _split(codes).view(rows // 16, 2, 8, depth // 64, 2, 2, 4, 4).permute(0, 3, 2, 6, 4, 1, 5, 7)
    # A word holds eight magnitudes in order. Its signs alternate between the halves, so that a mask
    # gives one half's, and a shift the other's, each at the top of its byte.
    words = _join((held & 7).flatten(-2) | (held & 8).transpose(-1, -2).flatten(-2))
    below, top = _below_top(codes, exponents)
    # tile, upper rows, row, 128 columns, 64 columns, block
    shifts = (FOLDABLE - below).view(rows // 16, 2, 8, depth // 128, 2, 2).permute(0, 3, 2, 5, 1, 4)
    row_scale = (top.double() - 127 - _TOP_SHIFT).exp2().float()
    return words.reshape(rows, -1).view(torch.int32), _join(shifts).reshape(rows, -1), row_scale.flatten()


def _below_top(codes: Tensor, exponents: Tensor) -> tuple[Tensor, Tensor]:
    """How far each block lies below its row's largest exponent, and that exponent. Zero blocks do not count."""
    used = (codes & 0x77).unflatten(1, (-1, BLOCK // 2)).amax(2) > 0
    top = (exponents * used).amax(1, keepdim=True)
    return (top - exponents) * used, top


def _split(pairs: Tensor) -> Tensor:
    return torch.stack((pairs & 15, pairs >> 4), -1).flatten(-2)


def _join(nibbles: Tensor) -> Tensor:
    return (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).contiguous()


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"
