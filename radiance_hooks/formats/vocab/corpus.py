"""Streams the passages of plain text and of JSONL chat logs, gzipped or not, a line at a time."""

import gzip
import io
import itertools
import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from radiance_hooks.formats.vocab.list_file import VocabError, encoding_of

PASSAGE = 2048  # characters, roughly: the unit that is tokenised, and held out
LONGEST_RECORD = 64 << 20  # characters
_LOG_SUFFIXES = {".jsonl", ".ndjson", ".json"}
_MODEL_ROLES = {"assistant", "gpt", "model", "bot"}
# Where OpenAI's requests, responses and batches, ShareGPT and Alpaca keep text, or something that holds it.
_GENERATED = (
    *("messages", "conversations", "conversation", "request", "response", "body", "choices", "message"),
    *("reasoning_content", "reasoning", "content", "value", "text", "completion", "output"),
    *("tool_calls", "function", "arguments"),
)
_GIVEN = ("prompt", "instruction", "input")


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
        self.records_without_text = 0

    def passages(self, path: Path) -> Iterator[str]:
        try:
            with path.open("rb") as raw:
                stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
                text, done = io.TextIOWrapper(stream, encoding_of(stream.peek(2))), 0
                for passage in self._read(path, text):
                    yield passage
                    if raw.seekable():
                        self._advance(raw.tell() - done)
                        done = raw.tell()
        except UnicodeError:
            raise VocabError(f"{path} is neither UTF-8 nor, with a byte-order mark, UTF-16") from None
        except (OSError, EOFError, zlib.error) as error:
            raise VocabError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None

    def _read(self, path: Path, text: TextIO) -> Iterator[str]:
        lines = enumerate(iter(lambda: text.readline(LONGEST_RECORD), ""), 1)
        first = next(((number, line) for number, line in lines if line.strip()), None)
        if first is None:
            return
        if "\0" in first[1]:
            raise VocabError(f"{path} holds NUL bytes: it is binary, or UTF-16 without a byte-order mark")
        lines_again = itertools.chain([first], lines)
        if Path(path.name.lower().removesuffix(".gz")).suffix in _LOG_SUFFIXES or _is_record(first[1]):
            for number, line in lines_again:
                yield from self._from_record(f"{path}, line {number}", line) if line.strip() else ()
        else:
            yield from _gathered(line for _, line in lines_again)

    def _from_record(self, place: str, line: str) -> Iterator[str]:
        if len(line) >= LONGEST_RECORD:
            raise VocabError(f"{place} is over {LONGEST_RECORD >> 20} Mi characters long")
        try:
            texts = list(self._texts(json.loads(line.lstrip("\ufeff"))))
        except (ValueError, RecursionError) as error:
            raise VocabError(
                f"{place} is not JSON ({getattr(error, 'msg', error)}). A chat log holds one record a line"
            ) from None
        self.records_without_text += not texts
        for text in texts:  # JSON can spell half a surrogate pair, which no tokenizer takes
            yield from _gathered(text.encode(errors="replace").decode().splitlines(keepends=True))

    def _texts(self, value: Any) -> Iterator[str]:
        if isinstance(value, str) and value:
            yield value
        elif isinstance(value, list):
            for item in value:
                yield from self._texts(item)
        elif isinstance(value, dict):
            role = value.get("role") or value.get("from") or "assistant"
            if self._all_roles or str(role).lower() in _MODEL_ROLES:
                for key in _GENERATED + _GIVEN * self._all_roles:
                    part = value.get(key)
                    is_parsed = key == "arguments" and isinstance(part, dict)
                    yield from self._texts(json.dumps(part, ensure_ascii=False) if is_parsed else part)


def _is_record(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def _gathered(lines: Iterable[str]) -> Iterator[str]:
    """Whole lines, joined up to about `PASSAGE` characters. A very long line is cut, before a space if it can."""
    passage = ""
    for line in lines:
        if (
            len(passage) >= PASSAGE and line.strip()
        ):  # blank lines make one token with the line end before them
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
