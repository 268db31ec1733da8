"""Read and write single safetensors files.

The safetensors library names neither file nor tensor when one is cut short, hides where tensors lie,
and writes only from memory. Its format is a length, a JSON header and the bytes, so this reads it directly.
"""

import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

from radiance_hooks.formats.checkpoint.errors import CheckpointError

MAX_HEADER = 100_000_000  # the format's own limit
CHUNK, HEADER_PIECE = 16 << 20, 64 << 10
_DTYPES_BY_BITS = {
    4: "F4",
    6: "F6_E2M3 F6_E3M2",
    8: "BOOL U8 I8 F8_E4M3 F8_E5M2 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
    16: "U16 I16 F16 BF16",
    32: "U32 I32 F32",
    64: "U64 I64 F64 C64",
}
BITS = {dtype: bits for bits, dtypes in _DTYPES_BY_BITS.items() for dtype in dtypes.split()}


class Entry(NamedTuple):
    """One tensor: its safetensors dtype, its shape, and where its bytes lie."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    file: Path
    start: int = 0
    size: int = 0

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError.about(self.name, self.file, problem)

    def chunks(self) -> Iterator[bytes]:
        with self.file.open("rb") as file:
            file.seek(self.start)
            for done in range(0, self.size, CHUNK):
                wanted = min(CHUNK, self.size - done)
                chunk = file.read(wanted)
                if len(chunk) < wanted:
                    raise self.error("the file is truncated")
                yield chunk

    def read(self) -> bytearray:
        return bytearray().join(self.chunks())


class Shard(NamedTuple):
    entries: list[Entry]
    metadata: dict[str, str] | None


def header_mentions(path: Path, mark: bytes) -> bool:
    """Searches in pieces that stay in the cache. On JSON, rfind takes half the time of `in`."""
    tail = b""
    for piece in _header_pieces(path):
        if piece.rfind(mark) >= 0 or mark in tail + piece[: len(mark)]:
            return True
        tail = piece[-len(mark) :]
    return False


def _header_pieces(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            lead = file.read(8)
            length = int.from_bytes(lead, "little")
            if lead == b"version ":
                raise CheckpointError(
                    f"{path}: this is a Git LFS pointer, not the weights; run `git lfs pull`"
                )
            if lead == bytes(8):
                raise CheckpointError(f"{path}: the file begins with zeros, as an unfinished download does")
            if length > MAX_HEADER:
                raise CheckpointError(f"{path}: not a safetensors file")
            if os.fstat(file.fileno()).st_size < 8 + length:
                raise CheckpointError(f"{path}: the file is truncated inside its header")
            for done in range(0, length, HEADER_PIECE):
                yield file.read(min(HEADER_PIECE, length - done))
    except OSError as error:
        raise CheckpointError(f"{path}: {error.strerror}") from error


def read_shard(path: Path) -> Shard:
    """Read a file's header, and check that its tensors fill the rest of the file exactly."""
    header = b"".join(_header_pieces(path))
    position = 8 + len(header)
    try:
        fields = json.loads(header, object_pairs_hook=_without_repeats)
        metadata = fields.pop("__metadata__", None)
        entries = [_entry(name, field, path, position) for name, field in fields.items()]
    except CheckpointError:
        raise
    except (ValueError, AttributeError, TypeError, RecursionError) as error:
        raise CheckpointError(f"{path}: damaged safetensors header: {error}") from error
    entries.sort(key=lambda entry: (entry.start, entry.size))
    length = path.stat().st_size
    for entry in entries:
        if entry.start != position:
            raise entry.error("its bytes do not begin where the tensor before it ends")
        position += entry.size
        if position > length:
            whole = entries[-1].start + entries[-1].size
            raise entry.error(f"the file is truncated: it has {length:,} of {whole:,} bytes")
    if position < length:
        raise CheckpointError(f"{path}: {length - position:,} stray bytes follow the last tensor")
    return Shard(entries, metadata)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        names = [name for name, _ in pairs]
        repeated = next(name for name, kept in zip(names, [*fields, None], strict=False) if name != kept)
        raise ValueError(f"{repeated} is repeated")
    return fields


def _entry(name: str, field: Any, path: Path, data: int) -> Entry:
    try:
        start, end = field["data_offsets"]
        entry = Entry(name, field["dtype"], tuple(field["shape"]), path, data + start, end - start)
        valid = all(type(number) is int and number >= 0 for number in (start, entry.size, *entry.shape))
        if valid and math.prod(entry.shape) * BITS[entry.dtype] == 8 * entry.size:
            return entry
    except (KeyError, TypeError, ValueError):
        pass
    raise CheckpointError.about(name, path, f"its dtype, shape and size do not agree: {field}")


def append(file: IO[bytes], name: str, dtype: str, shape: Iterable[int], data: bytes) -> Entry:
    """Add a tensor's bytes to a scratch file, from which `write_shard` can copy them."""
    entry = Entry(name, dtype, tuple(shape), Path(file.name), file.tell(), len(data))
    file.write(data)
    file.flush()
    return entry


def write_shard(
    path: Path,
    entries: Iterable[Entry],
    metadata: Mapping[str, str] | None,
    copied: Callable[[Entry, int], None],
) -> None:
    """Copy tensors from other files into a new one, a chunk at a time, telling `copied` of each."""
    ordered = sorted(entries, key=lambda entry: (-BITS[entry.dtype], entry.name))  # keeps each one aligned
    fields: dict[str, Any] = {} if metadata is None else {"__metadata__": metadata}
    position = 0
    for entry in ordered:
        offsets = [position, position := position + entry.size]
        fields[entry.name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": offsets}
    header = json.dumps(fields, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with path.open("xb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for entry in ordered:
            for chunk in entry.chunks():
                file.write(chunk)
                copied(entry, len(chunk))
        file.flush()
        os.fsync(file.fileno())
