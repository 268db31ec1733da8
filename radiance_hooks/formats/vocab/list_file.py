"""Vocabulary lists: the token ids that a drafter may propose, the most wanted first.

We write text with a versioned header. We read that, bare text with one id a line, a JSON list, `.npy` and `.pt`.
"""

import hashlib
import io
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from radiance_hooks import text
from radiance_hooks.formats.vocab import arrays
from radiance_hooks.formats.vocab.errors import VocabError as VocabError
from radiance_hooks.formats.vocab.errors import refuse_foreign_format
from radiance_hooks.text import encoding_of as encoding_of

FORMAT, VERSION = "radiance-hooks vocabulary list", 1
LARGEST_FILE = 16 << 20
_HEADER = re.compile(rf"\s*{FORMAT}, version (\S+)\s*")
_TOKENIZER = re.compile(r"\s*tokenizer: sha256:([0-9a-f]+)\b\s*(.*)")
_NUMBER = re.compile(r"[+-]?[0-9]{1,18}")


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
        ids = _checked(path, size, tokenizer)
    specials = [] if tokenizer is None else special_ids(tokenizer)
    return {*list(dict.fromkeys(ids))[: count or None], *(token for token in specials if token < size)}


def special_ids(tokenizer: Any) -> list[int]:
    """With the added tokens: Qwen does not mark `<think>` and `<tool_call>` as special."""
    return sorted({*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()})


def fingerprint(tokenizer: Any) -> str:
    """Of the base vocabulary alone, so that a list survives a fine-tune that adds tokens."""
    size = tokenizer.vocab_size
    pairs = sorted((token_id, piece) for piece, token_id in tokenizer.get_vocab().items() if token_id < size)
    return hashlib.sha256(json.dumps(pairs).encode()).hexdigest()[:32]


def render(ids: Iterable[int], tokenizer: Any, tokenizer_name: str) -> str:
    header = f"# {FORMAT}, version {VERSION}\n"
    header += f"# tokenizer: sha256:{fingerprint(tokenizer)} {json.dumps(tokenizer_name)}\n"
    return header + "".join(f"{token}\n" for token in ids)


def read(path: Path) -> Stored:
    return _parsed(path, _content(path))


def _content(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise VocabError(f"cannot read the vocabulary list {path}: {error.strerror}") from None
    if len(content) > LARGEST_FILE:
        raise VocabError(f"{path} is over {LARGEST_FILE >> 20} MiB, too large for a vocabulary list")
    return content


def _parsed(path: Path, content: bytes) -> Stored:
    if arrays.is_saved_array(content):
        return _from_values(path, arrays.load(path, content))
    refuse_foreign_format(path, content)
    # Ids are ASCII, so a comment in another encoding does no harm.
    written = text.decode(content, errors="replace")
    if not written.lstrip().startswith(("[", "{")):
        return _from_lines(path, written)
    arrays.check_length(path, sum(map(written.count, ",[{")) - 1)
    try:
        values = json.loads(written)
    except (ValueError, RecursionError) as error:
        raise VocabError(f"{path} is not valid JSON: {error}") from None
    return _from_values(path, values)


def _checked(path: Path, size: int, tokenizer: Any) -> list[int]:
    content = _content(path)
    stored = _parsed(path, content)
    if stored.fingerprint and tokenizer is not None and stored.fingerprint != fingerprint(tokenizer):
        raise VocabError(
            f"{path} was built for another tokenizer, {stored.tokenizer_name or stored.fingerprint}. "
            "Build one for this tokenizer with `radiance-hooks vocab build`"
        )
    if not stored.entries:
        raise VocabError(f"{path} lists no ids")
    ids = [token for _, token in stored.entries]
    if not stored.fingerprint:  # with one, we wrote the list
        arrays.refuse_other_numbers(path, ids, size, arrays.is_saved_array(content))
    for place, token in stored.entries:
        if not 0 <= token < size:
            hint = ". Was the list built for another tokenizer?" if token > 0 else ""
            raise VocabError(
                f"{path}, {place}: the id {token} is outside the vocabulary, 0 to {size - 1}{hint}"
            )
    return ids


def _from_lines(path: Path, written: str) -> Stored:
    stored = Stored([])
    for number, line in enumerate(io.StringIO(written, newline=None), 1):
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
            arrays.check_length(path, len(stored.entries))
        elif "\0" in value:
            raise VocabError(f"{path} holds NUL bytes: it is binary, or UTF-16 without a byte-order mark")
        elif value:
            raise VocabError(f"{path}, line {number}: expected one token id, got {value[:40]!r}")
    return stored


def _from_values(path: Path, values: Any) -> Stored:
    return Stored([(f"entry {n}", value) for n, value in enumerate(arrays.numbers_in(path, values), 1)])
