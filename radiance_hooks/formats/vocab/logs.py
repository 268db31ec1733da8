"""Tells chat logs from plain text, and streams their records: JSON lines, a JSON array, or indented objects."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from radiance_hooks.formats.vocab import chats
from radiance_hooks.formats.vocab.errors import VocabError

Lines = Iterable[tuple[int, str]]

LONGEST_RECORD = 64 << 20  # characters
_PIECE = 1 << 16
# Rotation adds a number or a date to the name.
_LOG_NAME = re.compile(r"\.(jsonl|ndjson|json)([-._][0-9][-._0-9t:]*)?(\.gz)?$", re.IGNORECASE)
_CHAT = re.compile(
    r"""["'](messages|conversations|choices)\\?["']\s*:\s*\[\s*\{"""
    r"""|["'](role|from)\\?["']\s*:\s*\\?["'](user|human|assistant|gpt)\\?["']"""
    r"""|"(prompt|instruction|request)"\s*:\s*["{].*"(completion|output|response)"\s*:"""
)
_DOCUMENT = re.compile(r'\s*(\[\s*)*(\{\s*["}]|(?<=[\[\s])["\]])')
_FIELD = re.compile(
    r'"(messages|conversations|choices|role|prompt|instruction|completion|response|text)"\s*:'
)


def holds_chat(line: str) -> bool:
    return bool(_CHAT.search(line, 0, _PIECE))


def is_log(path: Path, start: list[str]) -> bool:
    """`start` is the file's first lines. A log may begin with a cut record, and each line with a time."""
    if _LOG_NAME.search(path.name) or isinstance(_parsed(start[0]), dict):
        return True
    beginning = _beginning(start)
    if _DOCUMENT.match(beginning) and _FIELD.search(beginning):
        return True
    later = [line for line in start[1:] if line.strip()] or start
    records = sum(holds_chat(line) or isinstance(_parsed(line), dict) for line in later)
    return records > len(later) / 2


def other_form_of_chat(start: list[str]) -> str | None:
    """What the file is, if it holds chats but not as JSON."""
    columns = [column.strip(" \"'\n").lower() for column in re.split("[,;\t]", start[0][:_PIECE])]
    is_heading = len(columns) > 1 and all(re.fullmatch(r"[\w.]*( \w+)?", column) for column in columns)
    if is_heading and {*columns} & {*chats.ROLE_FIELDS, *chats.GIVEN_FIELDS, "messages", "conversations"}:
        return "a table"
    return "a transcript" if chats.is_transcript(_beginning(start)) else None


def records(path: Path, start: list[str], lines: Lines) -> Iterator[tuple[str, Any]]:
    """Each record with its place. `lines` are all of the file's, with their numbers."""
    first = _parsed(start[0])
    if first is None and _DOCUMENT.match(_beginning(start)):
        yield from _from_document(path, start[0].lstrip().startswith("["), lines)
    elif isinstance(first, list) and not "".join(start[1:]).strip():
        yield from ((f"{path}, record {number}", record) for number, record in enumerate(first, 1))
        yield from _from_lines(path, (pair for at, pair in enumerate(lines) if at))
    else:
        yield from _from_lines(path, lines)


def _beginning(start: list[str]) -> str:
    return "".join(line[:_PIECE] for line in start)


def _parsed(line: str) -> Any:
    try:
        return json.loads(line) if len(line) < LONGEST_RECORD else None
    except (ValueError, RecursionError):
        return None


def _from_lines(path: Path, lines: Lines) -> Iterator[tuple[str, Any]]:
    for number, line in lines:
        place = f"{path}, line {number}"
        if len(line) >= LONGEST_RECORD:
            raise VocabError(f"{place} is over {LONGEST_RECORD >> 20} Mi characters long")
        if not (line := line.lstrip("\ufeff").strip()):  # joined files keep their byte-order marks
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise VocabError(
                f"{place} is not JSON ({getattr(error, 'msg', error)}): {line[:40]!r}. "
                "Remove a line that was cut, and anything that stands before or after a record"
            ) from None
        yield place, record


def _from_document(path: Path, is_array: bool, lines: Lines) -> Iterator[tuple[str, Any]]:
    import ijson

    ready = ijson.sendable_list()
    parser = ijson.items_coro(ready, "item" if is_array else "", multiple_values=not is_array)
    number = 0
    try:
        for number, line in lines:
            for at in range(0, len(line), _PIECE):
                try:
                    parser.send(line[at : at + _PIECE].encode())
                except UnicodeDecodeError:
                    raise ijson.JSONError("a \\u escape is half of a surrogate pair") from None
                yield from ((f"{path}, the record that ends by line {number}", record) for record in ready)
                ready.clear()
        parser.close()
    except ijson.JSONError as error:
        cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        raise VocabError(f"{path}, line {number} is not JSON ({cause.splitlines()[0]})") from None
