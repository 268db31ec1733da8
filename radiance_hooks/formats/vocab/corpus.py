"""Streams the passages of plain text and of chat logs, gzipped or not, a line or a record at a time."""

import gzip
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from radiance_hooks import text
from radiance_hooks.formats.vocab import chats, logs
from radiance_hooks.formats.vocab.errors import VocabError, refuse_foreign_format
from radiance_hooks.formats.vocab.logs import LONGEST_RECORD

PASSAGE = 2048  # characters, roughly: the unit that is tokenised, and held out
_HEAD = 1 << 14  # characters: enough of a file to tell what it is


def files_in(paths: Iterable[Path]) -> list[Path]:
    """Each file once. A folder stands for all below it that is not hidden."""
    found: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise VocabError(f"{path} does not exist")
        below = (file for file in sorted(path.rglob("*")) if file.is_file())
        visible = (file for file in below if not any(p.startswith(".") for p in file.relative_to(path).parts))
        for file in visible if path.is_dir() else [path]:
            found.setdefault(file.resolve(), file)
    return list(found.values())


class Corpus:
    """`all_roles` takes every turn of a chat, and not only the model's. `advance` is told the bytes read."""

    def __init__(self, all_roles: bool = False, advance: Callable[[int], None] = lambda size: None) -> None:
        self._all_roles, self._advance = all_roles, advance
        self._chats = chats.ChatReader(all_roles)
        self.records_without_text = 0
        self._records_in_plain_text = 0
        self._empty_files: list[Path] = []

    def notes(self) -> Iterator[str]:
        """What has been left out or may have been misread so far, for the user to judge."""
        if self._empty_files:
            yield f"{len(self._empty_files):,} file(s) are empty, such as {self._empty_files[0]}"
        if self.records_without_text:
            note = f"{self.records_without_text:,} records hold no text in a field that is known"
            yield note + ("" if self._all_roles else ", or none by the model (see --all-roles)")
        if roles := self._chats.unknown_roles:
            listed = ", ".join(f"{role!r} ({turns:,})" for role, turns in roles.items())
            yield f"turns with these unknown roles were left out (see --all-roles): {listed}"
        if speaker := self._chats.unknown_speaker:
            yield (
                f"records with an unknown speaker or sender, such as {speaker!r}, were counted as the model's. "
                'If they are not, give them the role "user"'
            )
        if self._records_in_plain_text:
            yield (
                f"{self._records_in_plain_text:,} lines of plain text look like chat records, and were counted "
                "whole. To count the model's turns alone, put the records in a .jsonl file"
            )

    def passages(self, path: Path) -> Iterator[str]:
        try:
            with path.open("rb") as raw:
                stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
                refuse_foreign_format(path, stream.peek(32))
                done = 0
                for passage in self._read(path, text.reader(stream)):
                    yield passage
                    if raw.seekable():
                        self._advance(raw.tell() - done)
                        done = raw.tell()
        except UnicodeError:
            raise VocabError(f"{path} is neither UTF-8 nor, with a byte-order mark, UTF-16") from None
        except (OSError, EOFError, zlib.error) as error:
            raise VocabError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None

    def _read(self, path: Path, file: TextIO) -> Iterator[str]:
        rest = iter(lambda: file.readline(LONGEST_RECORD), "")
        numbered = itertools.dropwhile(lambda pair: not pair[1].strip(), enumerate(rest, 1))
        head, length = [], 0
        for number, line in numbered:
            head.append((number, line))
            length += len(line)
            if length > (_HEAD if len(head) > 2 else LONGEST_RECORD - 1):
                break
        if not head:
            self._empty_files.append(path)
            return
        start, lines = [line for _, line in head], itertools.chain(head, numbered)
        if "\0" in start[0]:
            raise VocabError(f"{path} holds NUL bytes: it is binary, or UTF-16 without a byte-order mark")
        if logs.is_log(path, start):
            for place, record in logs.records(path, start, lines):
                yield from self._from_record(place, record)
            return
        if not self._all_roles and (kind := logs.other_form_of_chat(start)):
            raise VocabError(
                f"{path} is {kind}, in which the model's turns cannot be told from the others. "
                "Convert it to JSONL, or pass --all-roles to count all of it"
            )
        yield from _gathered(self._watched(line) for _, line in lines)

    def _watched(self, line: str) -> str:
        self._records_in_plain_text += logs.holds_chat(line)
        return line

    def _from_record(self, place: str, record: Any) -> Iterator[str]:
        try:
            found = self._chats.texts(record)
        except chats.UnclearError as error:
            raise VocabError(f"{place}: {error}") from None
        except RecursionError:
            raise VocabError(f"{place} is nested too deeply") from None
        self.records_without_text += not found
        for written in found:  # JSON can spell half a surrogate pair, which no tokenizer takes
            yield from _gathered(written.encode(errors="replace").decode().splitlines(keepends=True))


def _gathered(lines: Iterable[str]) -> Iterator[str]:
    """Whole lines, joined up to about `PASSAGE` characters. A very long line is cut, before a space if it can."""
    passage = ""
    for line in lines:
        # Blank lines make one token with the line end before them.
        if len(passage) >= PASSAGE and line.strip():
            yield passage
            passage = ""
        passage, start = passage + line, 0
        while len(passage) - start > 4 * PASSAGE:
            end = passage.rfind(" ", start + PASSAGE, start + 2 * PASSAGE)
            end = start + 2 * PASSAGE if end < 0 else end
            yield passage[start:end]
            start = end
        passage = passage[start:]
    if passage:
        yield passage
