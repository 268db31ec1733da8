"""Reads a log as it reaches people: compressed, re-encoded, wrapped by a collector or cut short."""

import contextlib
import io
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from radiance_hooks.cli.output import expanded, stop
from radiance_hooks.engine import folded, records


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
        """Why nothing was found. A log without events does not prove that the hooks did not load."""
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
    from xopen import xopen  # only here, since `bench` runs on hosts that lack it

    reading = Reading()
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if log == "-" else expanded(log).open("rb") as file:
            # xopen trusts a name more than the content, and its threads would hold back a pipe's last lines.
            _read_lines(xopen(io.BufferedReader(_Nameless(file)), "rb", threads=0), reading, take)
    except KeyboardInterrupt:
        pass  # a pipe from a live server has no end, so report what came
    except OSError as error:
        stop(f"cannot read {name}: {error.strerror or error}")
    return reading


class _Nameless(io.RawIOBase):
    def __init__(self, file: Any) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto1(buffer)


def _undamaged_lines(file: Any, reading: Reading) -> Iterator[str]:
    try:
        if file.peek(4).startswith(b"PK\x03\x04"):  # some of its members may look like text
            reading.damage = "it is a zip archive: unpack it first"
            return
        yield from records.lines_of(file)
    except Exception as error:  # each of xopen's decompressors has error classes of its own
        reading.damage = str(error)


def _read_lines(file: Any, reading: Reading, take: Callable[[records.Record], None]) -> None:
    verdicts = folded.Unfolder()
    for line in _undamaged_lines(file, reading):
        reading.lines += 1
        before = reading.events
        for record in records.parse_all(line, verdicts):
            reading.events += 1
            take(record)
        if reading.events == before:
            reading.is_binary |= "\0" in line
            is_whole = line.endswith("\n")  # the last line may still be being written
            if is_whole and records.looks_like_an_event(line):
                reading.unreadable += 1
                reading.first_unreadable = reading.first_unreadable or reading.lines
