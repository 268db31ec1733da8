"""Vocabulary lists: the token ids that a drafter may propose, the most wanted first.

We write text with a versioned header. We read that, bare text with one id a line, a JSON list, and `.pt`.
"""

import codecs
import hashlib
import io
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

FORMAT, VERSION = "radiance-hooks vocabulary list", 1
LARGEST_FILE = 64 << 20
_HEADER = re.compile(rf"\s*{FORMAT}, version (\S+)\s*")
_TOKENIZER = re.compile(r"\s*tokenizer: sha256:([0-9a-f]+)\b\s*(.*)")
_NUMBER = re.compile(r"[+-]?[0-9]{1,18}")


class VocabError(ValueError):
    """A list or a text cannot be used. The message names the file, and the line if there is one."""


class Stored(NamedTuple):
    entries: list[tuple[str, int]]  # where each id stands, and the id
    fingerprint: str | None = None
    tokenizer_name: str = ""


def load(source: str, count: int, size: int, tokenizer: Any) -> set[int]:
    """The ids to keep of a vocabulary of `size`, with the special tokens. `tokenizer` may be None.

    `source` is a file, a number of leading ids, or empty. `count`, unless 0, keeps only that many of them.
    """
    path = Path(source)
    # The engine has made a path even of a bare number.
    if not source or (_NUMBER.fullmatch(path.name.strip()) and not path.exists()):
        leading = int(path.name) if source else count
        if not 0 < leading <= size:
            raise VocabError(f"a count of ids must be from 1 to the vocabulary's size, {size}, not {leading}")
        ids: Iterable[int] = range(leading)
    else:
        ids = _checked(path, read(path), size, tokenizer)
    specials = [] if tokenizer is None else special_ids(tokenizer)
    return {*list(dict.fromkeys(ids))[: count or None], *(token for token in specials if token < size)}


def special_ids(tokenizer: Any) -> list[int]:
    """With the added tokens: Qwen does not mark `<think>` and `<tool_call>` as special."""
    return sorted({*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()})


def fingerprint(tokenizer: Any) -> str:
    """Of the base vocabulary alone, so that a list survives a fine-tune that adds tokens."""
    size = tokenizer.vocab_size
    pairs = sorted((token_id, text) for text, token_id in tokenizer.get_vocab().items() if token_id < size)
    return hashlib.sha256(json.dumps(pairs).encode()).hexdigest()[:32]


def render(ids: Iterable[int], tokenizer: Any, tokenizer_name: str) -> str:
    header = f"# {FORMAT}, version {VERSION}\n"
    header += f"# tokenizer: sha256:{fingerprint(tokenizer)} {json.dumps(tokenizer_name)}\n"
    return header + "".join(f"{token}\n" for token in ids)


def encoding_of(start: bytes) -> str:
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def read(path: Path) -> Stored:
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise VocabError(f"cannot read the vocabulary list {path}: {error.strerror}") from None
    if len(content) > LARGEST_FILE:
        raise VocabError(f"{path} is over {LARGEST_FILE >> 20} MiB, too large for a vocabulary list")
    if content.startswith((b"PK\x03\x04", b"\x80")):  # torch's zip format, or its older pickle
        return _from_values(path, _unpickle(path, content))
    # Ids are ASCII, so a comment in another encoding does no harm.
    text = content.decode(encoding_of(content), errors="replace")
    if not text.lstrip().startswith(("[", "{")):
        return _from_lines(path, text)
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise VocabError(f"{path} is not valid JSON: {error}") from None
    return _from_values(path, values)


def _checked(path: Path, stored: Stored, size: int, tokenizer: Any) -> list[int]:
    if stored.fingerprint and tokenizer is not None and stored.fingerprint != fingerprint(tokenizer):
        raise VocabError(
            f"{path} was built for another tokenizer, {stored.tokenizer_name or stored.fingerprint}. "
            "Build one for this tokenizer with `radiance-hooks vocab build`"
        )
    if not stored.entries:
        raise VocabError(f"{path} lists no ids")
    for place, token in stored.entries:
        if not 0 <= token < size:
            hint = ". Was the list built for another tokenizer?" if token > 0 else ""
            raise VocabError(
                f"{path}, {place}: the id {token} is outside the vocabulary, 0 to {size - 1}{hint}"
            )
    return [token for _, token in stored.entries]


def _from_lines(path: Path, text: str) -> Stored:
    stored = Stored([])
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        value, _, comment = (part.strip() for part in line.lstrip("\ufeff").partition("#"))
        if (header := _HEADER.fullmatch(comment)) and header[1] != str(VERSION):
            raise VocabError(
                f"{path} is a list of version {header[1]}, and this release reads version {VERSION}"
            )
        if named := _TOKENIZER.fullmatch(comment):
            if stored.fingerprint not in (None, named[1]):
                raise VocabError(f"{path}, line {number}: the file joins lists for different tokenizers")
            stored = Stored(stored.entries, named[1], named[2])
        if _NUMBER.fullmatch(value):
            stored.entries.append((f"line {number}", int(value)))
        elif value:
            raise VocabError(f"{path}, line {number}: expected one token id, got {value[:40]!r}")
    return stored


def _from_values(path: Path, values: Any) -> Stored:
    if not isinstance(values, list | tuple):
        raise VocabError(f"{path} must hold a flat list of token ids, not a {type(values).__name__}")
    for number, value in enumerate(values, 1):
        if type(value) is not int:
            raise VocabError(f"{path}, entry {number}: expected a token id, got {repr(value)[:40]}")
    return Stored([(f"entry {number}", value) for number, value in enumerate(values, 1)])


def _unpickle(path: Path, content: bytes) -> Any:
    import torch

    try:
        value = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged archive raises nearly anything
        raise VocabError(
            f"{path} is damaged, or holds more than a tensor or a list of ids ({type(error).__name__})"
        ) from None
    return value.tolist() if isinstance(value, torch.Tensor) else value
