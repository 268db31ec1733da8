"""Reads a log as it reaches people: compressed, re-encoded, wrapped by a collector or cut short."""

import bz2
import contextlib
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from radiance_hooks.cli.output import expanded, stop
from radiance_hooks.engine import records

_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_ARCHIVES = {b"PK\x03\x04": "a zip archive", b"\x28\xb5\x2f\xfd": "compressed with zstd"}


@dataclass
class Reading:
    """What a log held beside the events that `report` shows."""

    lines: int = 0
    events: int = 0
    unreadable: int = 0  # lines that look like events, and are none
    first_unreadable: int = 0
    is_binary: bool = False
    damage: str | None = None

    @property
    def is_doubtful(self) -> bool:
        return bool(self.unreadable or self.is_binary or self.damage)

    def note(self) -> str | None:
        notes = [f"it can be read only up to line {self.lines} ({self.damage})"] if self.damage else []
        if self.unreadable:
            notes.append(
                f"{self.unreadable} of its lines, from line {self.first_unreadable} on, look like events but cannot "
                "be read. They may have been cut, wrapped, quoted as CSV, indented or edited"
            )
        return "; ".join(notes) or None

    def why_empty(self) -> str:
        """No log proves by its silence that the hooks did not load."""
        if note := self.note():
            return f"holds no readable event: {note}"
        if self.is_binary:
            return "holds NUL bytes and no event. Give a text file, in UTF-8"
        if self.events:
            return "holds no radiance_hooks event about a hook. RADIANCE_LOG_LEVEL may have left those out"
        return (
            "holds no radiance_hooks event. Check that it has the server's stderr up to where it was ready, that "
            "RADIANCE_LOG_LEVEL is not above info, and with `radiance-hooks doctor` that the hooks are switched on"
        )


def read(log: str, name: str, take: Callable[[records.Record], None]) -> Reading:
    """Hand each event to `take`. `log` is a path, or - for standard input."""
    reading = Reading()
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if log == "-" else expanded(log).open("rb") as file:
            _read_lines(_unpacked(file, name), reading, take)
    except KeyboardInterrupt:
        pass  # a pipe from a live server has no end, so report what came
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        reading.damage = str(error)
    except OSError as error:
        stop(f"cannot read {name}: {error.strerror or error}")
    return reading


def _unpacked(file: Any, name: str) -> Any:
    file = file if hasattr(file, "peek") else io.BufferedReader(file)
    start = file.peek(8)
    for mark, what in _ARCHIVES.items():
        if start.startswith(mark):
            stop(f"{name} is {what}: unpack it first")
    return next((opener(file) for mark, opener in _OPENERS.items() if start.startswith(mark)), file)


def _read_lines(file: Any, reading: Reading, take: Callable[[records.Record], None]) -> None:
    for line in records.lines_of(file):
        reading.lines += 1
        before = reading.events
        for record in records.parse_all(line):
            reading.events += 1
            take(record)
        if reading.events == before:
            reading.is_binary |= "\0" in line
            if line.endswith("\n") and records.looks_like_an_event(
                line
            ):  # the last may still be being written
                reading.unreadable += 1
                reading.first_unreadable = reading.first_unreadable or reading.lines
