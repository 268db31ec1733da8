"""Repacks a checkpoint's INT4, NVFP4 or MXFP4 tensors into the layout that the GEMM reads. No value is rounded."""

from collections.abc import Callable

import torch
from torch import Tensor

from radiance_kernels.formats.w4a16.layout import (
    CODE_ORDER,
    INT4_GROUPS,
    MXFP4_GROUP,
    NVFP4_GROUP,
    TILE_DEPTH,
    TILE_ROWS,
    ZERO_GROUP,
    Weights,
    in_pairs,
    join_nibbles,
    split_nibbles,
)

_CHUNK_BYTES = 16 << 20  # of codes. It bounds the temporaries.
# The kernels read a code as 2^-14 times its value. Scales times 2^7 are normal float16 numbers, and the row's
# scale supplies the other 2^7.
_NVFP4_LIFT = 2.0**7
# A row's largest MXFP4 scale becomes 2^15. This many binades below it, the smallest code is still a float16 number.
_MXFP4_TOP, MXFP4_BINADES = 15, 24


class UnpackableError(ValueError):
    """The tensors are valid, but the layout cannot hold them."""


def pack_int4(codes: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Weights:
    """From compressed-tensors' layout, which is the transpose of GPTQ's.

    `codes` is int32 [N, K / 8], and `scales` [N, groups] in the activations' type. `zeros` is int32
    [N / 8 rounded up, groups], or None for the zero point 8. The lowest nibble of a word comes first.
    """
    _expect("codes", codes, (torch.int32,))
    rows, depth = len(codes), codes.shape[1] * 8
    _expect("scales", scales, (torch.bfloat16, torch.float16), rows)
    groups = scales.shape[1]
    if zeros is not None:
        _expect("zeros", zeros, (torch.int32,), -(-rows // 8), groups)
        zeros = split_nibbles(zeros.T).T[:rows]
    _check_depth(depth)
    group = max((size for size in INT4_GROUPS if depth % (groups * size) == 0), default=None)
    if group is None:
        raise UnpackableError(f"its groups of {depth / groups:g} columns are no multiple of {INT4_GROUPS[0]}")

    def pack_rows(codes: Tensor, scales: Tensor, zeros: Tensor | None = None) -> tuple[Tensor, ...]:
        words = _by_thread(split_nibbles(codes))
        scales = in_pairs(scales.repeat_interleave(depth // group // groups, 1), group)
        if zeros is None:
            return words, scales
        zeros = in_pairs(zeros.repeat_interleave(depth // ZERO_GROUP // groups, 1), ZERO_GROUP)
        return words, scales, join_nibbles(zeros)

    return Weights(*_in_chunks(pack_rows, codes, scales, *(() if zeros is None else (zeros,))))


def pack_nvfp4(codes: Tensor, scales: Tensor, global_scale: Tensor) -> Weights:
    """`codes` is uint8 [N, K / 2], and `scales` float8_e4m3fn [N, K / 16].

    `global_scale` is a float32 multiplier: one, or one for each row. A negative scale gives its sign to its
    codes, and a NaN makes its whole row NaN, so no value is refused.
    """
    _expect("codes", codes, (torch.uint8,))
    rows, depth = len(codes), codes.shape[1] * 2
    _expect("scales", scales, (torch.float8_e4m3fn,), rows, depth // NVFP4_GROUP)
    if global_scale.dtype != torch.float32 or global_scale.numel() not in (1, rows):
        found = f"{global_scale.dtype} {list(global_scale.shape)}"
        raise ValueError(f"global_scale must be 1 or {rows} float32 numbers, not {found}")
    _check_depth(depth)

    def pack_rows(codes: Tensor, scales: Tensor) -> tuple[Tensor, ...]:
        signs, sizes = scales >> 7 << 3, scales & 0x7F
        is_nan = sizes == 0x7F
        lifted = sizes.masked_fill_(is_nan, 0).view(torch.float8_e4m3fn).half() * _NVFP4_LIFT
        # The bfloat16 decoder cannot form a scale of zero, so such a group keeps only its signs.
        mask = torch.where(sizes == 0, 8, 15).to(torch.uint8)
        groups = (split_nibbles(codes).unflatten(1, (-1, NVFP4_GROUP)) ^ signs[..., None]) & mask[..., None]
        top_bits = (lifted.view(torch.int16) >> 7).to(torch.uint8)
        return _by_thread(groups.flatten(1)), in_pairs(top_bits, NVFP4_GROUP), is_nan.any(1)

    words, top_bits, is_nan = _in_chunks(pack_rows, codes, scales.view(torch.uint8))
    row_scale = global_scale.reshape(-1).expand(rows) * _NVFP4_LIFT
    row_scale = torch.nn.functional.pad(row_scale, (0, len(words) - rows))
    return Weights(words, top_bits, None, row_scale.masked_fill(is_nan, torch.nan))


def pack_mxfp4(codes: Tensor, exponents: Tensor) -> Weights:
    """`codes` is uint8 [N, K / 2], and `exponents` uint8 [N, K / 32] with the bias 127."""
    _expect("codes", codes, (torch.uint8,))
    _expect("exponents", exponents, (torch.uint8,), len(codes), codes.shape[1] * 2 // MXFP4_GROUP)
    _check_depth(codes.shape[1] * 2)

    def pack_rows(codes: Tensor, exponents: Tensor) -> tuple[Tensor, ...]:
        has_weights = (codes & 0x77).unflatten(1, (exponents.shape[1], -1)).amax(2) > 0
        top = (exponents * has_weights).amax(1, keepdim=True).int()
        below = (top - exponents) * has_weights
        in_float16 = (_MXFP4_TOP + 15 - below.clamp(max=MXFP4_BINADES)) << 3
        row_scale = torch.exp2(top[:, 0].double() - 127 - _MXFP4_TOP + 14).float()
        flaws = (below > MXFP4_BINADES).any(1) | (exponents == 0xFF).any(1)
        return _by_thread(split_nibbles(codes)), in_pairs(in_float16.byte(), MXFP4_GROUP), row_scale, flaws

    words, top_bits, row_scale, flaws = _in_chunks(pack_rows, codes, exponents)
    if bool(flaws.any()):
        raise UnpackableError(
            f"a group's scale is NaN, or more than {MXFP4_BINADES} binades below its row's largest"
        )
    return Weights(words, top_bits, None, row_scale)


def _by_thread(nibbles: Tensor) -> Tensor:
    tiled = nibbles.view(len(nibbles) // TILE_ROWS, 2, 8, -1, 4, 2, 4, 2)
    return join_nibbles(tiled.permute(CODE_ORDER).reshape(nibbles.shape)).view(torch.int32)


def _in_chunks(pack_rows: Callable[..., tuple[Tensor, ...]], *parts: Tensor) -> list[Tensor]:
    """The last chunk is filled up to a whole tile with zeros."""
    rows = max(1, _CHUNK_BYTES // (parts[0][0].nbytes * TILE_ROWS)) * TILE_ROWS
    packed = [
        pack_rows(*(torch.nn.functional.pad(part, (0, 0, 0, -len(part) % TILE_ROWS)) for part in chunk))
        for chunk in zip(*(part.split(rows) for part in parts), strict=True)
    ]
    return [torch.cat(chunks) for chunks in zip(*packed, strict=True)]


def _check_depth(depth: int) -> None:
    if depth % TILE_DEPTH:
        raise UnpackableError(f"its input width of {depth} is no multiple of {TILE_DEPTH}")


def _expect(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], *leading: int) -> None:
    shape = tuple(tensor.shape)
    if tensor.dtype not in dtypes or len(shape) != 2 or 0 in shape or shape[: len(leading)] != leading:
        sizes = ", ".join([*map(str, leading), "any", "any"][:2])
        wanted = f"{' or '.join(map(str, dtypes))} [{sizes}]"
        raise ValueError(f"{name} must be {wanted}, not {tensor.dtype} {list(shape)}")
