"""Decode CSF block scales: each byte is its row's base plus a small code, unless an exception replaces it.

The batched forms take many matrices of one shape, and their exceptions as `patches`: int64 words of
`position << 8 | byte`, with positions counted through the whole batch. They check shapes but not values.
"""

import torch
import triton
import triton.language as tl

from radiance_kernels.common.registry import define_op
from radiance_kernels.common.support import interpreting

SLAB = 16  # rows whose bases and codes are stored together
BLOCK = 1024


@triton.jit
def _slabs_kernel(
    fixed: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    ROW_BYTES: tl.constexpr = (COLUMNS * BITS + 7) // 8
    matrix = tl.program_id(1).to(tl.int64)
    cell = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row, column = cell // COLUMNS, cell % COLUMNS
    inside = row < rows
    slab = fixed + matrix * rows * (1 + ROW_BYTES) + row // 16 * 16 * (1 + ROW_BYTES)
    base = tl.load(slab + row % 16, inside).to(tl.int32)
    byte = tl.load(slab + 16 + row % 16 * ROW_BYTES + column * BITS // 8, inside).to(tl.int32)
    code = (byte >> (column * BITS % 8)) & ((1 << BITS) - 1)
    tl.store(out + matrix * rows * COLUMNS + cell, (base + code).to(tl.uint8), inside)


@triton.jit
def _bands_kernel(
    bases: tl.tensor,
    codes: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    matrix = tl.program_id(1).to(tl.int64)
    cell = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, column = cell // COLUMNS, cell % COLUMNS
    inside = row < rows
    # A band of 128 rows stores one pair of columns after another; an odd last column stands alone.
    top, left = row // 128 * 128, column // 2 * 2
    height, width = tl.minimum(rows - top, 128), tl.minimum(COLUMNS - left, 2)
    nibble = (matrix * rows + top) * COLUMNS + left * height + (row - top) * width + column % 2
    code = (tl.load(codes + nibble // 2, inside).to(tl.int32) >> (nibble % 2 * 4).to(tl.int32)) & 15
    base = tl.load(bases + matrix * rows + row, inside).to(tl.int32)
    tl.store(out + matrix * rows * COLUMNS + cell, (base + code).to(tl.uint8), inside)


@triton.jit(do_not_specialize=["count", "cells"])
def _patch_kernel(
    patches: tl.tensor, out: tl.tensor, count: tl.tensor, cells: tl.tensor, BLOCK: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    patch = tl.load(patches + index, index < count, other=-1)
    position = patch >> 8
    tl.store(out + position, (patch & 255).to(tl.uint8), (position >= 0) & (position < cells))


def _patch(out: torch.Tensor, patches: torch.Tensor) -> torch.Tensor:
    if count := patches.numel():
        with torch.cuda.device(out.get_device()):
            _patch_kernel[(triton.cdiv(count, BLOCK),)](patches.contiguous(), out, count, out.numel(), BLOCK)
    return out


def _check_batch(patches: torch.Tensor, *streams: torch.Tensor) -> None:
    if patches.dtype != torch.int64 or any(stream.dtype != torch.uint8 for stream in streams):
        raise ValueError("a CSF batch needs uint8 streams and int64 patches")
    if len(streams[0]) > 65535:
        raise ValueError(f"a CSF batch holds at most 65535 matrices, not {len(streams[0])}")


def _decode_slabs(fixed: torch.Tensor, patches: torch.Tensor, columns: int, bits: int = 4) -> torch.Tensor:
    """Decode `fixed` [N, R/16, slab bytes] to uint8 [N, R, columns]. MXFP4's codes have `bits=1`."""
    out = _slabs_output(fixed, patches, columns, bits)
    if out.numel():
        count, rows, _ = out.shape
        grid = (triton.cdiv(rows * columns, BLOCK), count)
        with torch.cuda.device(out.get_device()):  # Triton launches on the current device
            _slabs_kernel[grid](fixed.contiguous(), out, rows, columns, bits, BLOCK)
    return _patch(out, patches)


def _slabs_output(fixed: torch.Tensor, patches: torch.Tensor, columns: int, bits: int = 4) -> torch.Tensor:
    _check_batch(patches, fixed)
    if bits not in (1, 4) or fixed.ndim != 3 or fixed.shape[2] != SLAB * (1 + (columns * bits + 7) // 8):
        raise ValueError(f"fixed {list(fixed.shape)} does not hold slabs of {columns} {bits}-bit codes a row")
    return fixed.new_empty(fixed.shape[0], fixed.shape[1] * SLAB, columns)


def _decode_bands(bases: torch.Tensor, codes: torch.Tensor, patches: torch.Tensor) -> torch.Tensor:
    """Decode `csf_32x2_v1` from `bases` [N, R] and `codes` [N, R*C/2] to uint8 [N, R, C]."""
    out = _bands_output(bases, codes, patches)
    if out.numel():
        count, rows, columns = out.shape
        grid = (triton.cdiv(rows * columns, BLOCK), count)
        with torch.cuda.device(out.get_device()):
            _bands_kernel[grid](bases.contiguous(), codes.contiguous(), out, rows, columns, BLOCK)
    return _patch(out, patches)


def _bands_output(bases: torch.Tensor, codes: torch.Tensor, patches: torch.Tensor) -> torch.Tensor:
    _check_batch(patches, bases, codes)
    count, rows = bases.shape
    if not rows or rows % 32 or codes.ndim != 2 or codes.shape[0] != count or 2 * codes.shape[1] % rows:
        raise ValueError(f"bases {list(bases.shape)} and codes {list(codes.shape)} are not 32-row blocks")
    return bases.new_empty(count, rows, 2 * codes.shape[1] // rows)


def _geometry(fixed: torch.Tensor, exceptions: torch.Tensor) -> tuple[int, int]:
    if fixed.dtype != torch.uint8 or fixed.ndim != 2 or fixed.shape[1] % SLAB or fixed.shape[1] <= SLAB:
        raise ValueError(f"fixed must be uint8 [R/16, 16 + 8C], not {fixed.dtype} {list(fixed.shape)}")
    if exceptions.dtype != torch.uint32 or exceptions.ndim != 1:
        raise ValueError(f"exceptions must be uint32 [n], not {exceptions.dtype} {list(exceptions.shape)}")
    rows, columns = fixed.shape[0] * SLAB, (fixed.shape[1] - SLAB) // 8
    if rows * columns > 1 << 24:
        raise ValueError(f"{rows} x {columns} scales are more than 24-bit positions can address")
    return rows, columns


def _checked_patches(fixed: torch.Tensor, exceptions: torch.Tensor, cells: int) -> torch.Tensor:
    words = exceptions.view(torch.int32).long()
    positions = words & 0xFFFFFF
    if (fixed[:, :SLAB] > 240).any():
        raise ValueError("a row's base is over 240")
    if (positions >= cells).any() or (positions.diff() <= 0).any():
        raise ValueError(f"exception positions must increase and stay below {cells}")
    return positions << 8 | (words >> 24) & 255


def _decode(fixed: torch.Tensor, exceptions: torch.Tensor) -> torch.Tensor:
    """Decode one `csf` matrix to float8_e4m3fn [R, C]. It checks the values, so it waits for the device."""
    if fixed.is_cpu and not interpreting():
        return csf_decode_reference(fixed, exceptions)
    rows, columns = _geometry(fixed, exceptions)
    patches = _checked_patches(fixed, exceptions, rows * columns)
    return _decode_slabs(fixed[None], patches, columns)[0].view(torch.float8_e4m3fn)


def _output(fixed: torch.Tensor, exceptions: torch.Tensor) -> torch.Tensor:
    return fixed.new_empty(_geometry(fixed, exceptions), dtype=torch.float8_e4m3fn)


csf_decode = define_op("csf_decode(Tensor fixed, Tensor exceptions) -> Tensor", _decode, _output)
csf_decode_batch = define_op(
    "csf_decode_batch(Tensor fixed, Tensor patches, int columns, int bits=4) -> Tensor",
    _decode_slabs,
    _slabs_output,
)
csf32_decode_batch = define_op(
    "csf32_decode_batch(Tensor bases, Tensor codes, Tensor patches) -> Tensor", _decode_bands, _bands_output
)


def csf_decode_reference(fixed: torch.Tensor, exceptions: torch.Tensor) -> torch.Tensor:
    """`csf_decode` in plain torch."""
    rows, columns = _geometry(fixed, exceptions)
    patches = _checked_patches(fixed, exceptions, rows * columns)
    pairs = fixed[:, SLAB:].reshape(rows, columns // 2)
    out = fixed[:, :SLAB].reshape(rows, 1).repeat(1, columns)
    out[:, 0::2] += pairs & 15
    out[:, 1::2] += pairs >> 4
    out.view(-1)[patches >> 8] = (patches & 255).to(torch.uint8)
    return out.view(torch.float8_e4m3fn)
