"""Vocabulary lists: the token ids that a drafter may propose, the most wanted first.

We write text with a versioned header. We read that, bare text with one id a line, a JSON list, `.npy` and `.pt`.
"""

import hashlib
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from radiance_hooks import text
from radiance_hooks.formats.vocab import arrays
from radiance_hooks.formats.vocab.errors import VocabError, refuse_foreign_format

FORMAT, VERSION = "radiance-hooks vocabulary list", 1
LARGEST_FILE = 64 << 20
_BATCH = 1 << 16  # characters
_HEADER = re.compile(rf"\s*{FORMAT}, version (\S+)\s*")
_TOKENIZER = re.compile(r"\s*tokenizer: sha256:([0-9a-f]+)\b\s*(.*)")
_NUMBER = re.compile(r"[+-]?[0-9]{1,18}")
_ONLY_IDS = re.compile(r"(?:[0-9]{1,18}\n)++")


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
    reader = _Reader(path)
    entries = [
        (f"{reader.unit} {place}", token)
        for places, ids in reader.batches()
        for place, token in zip(places, ids, strict=True)
    ]
    return Stored(entries, reader.fingerprint, reader.tokenizer_name)


def _checked(path: Path, size: int, tokenizer: Any) -> list[int]:
    reader, census = _Reader(path), arrays.Census()
    for places, ids in reader.batches():
        census.add(places, ids)
        arrays.check_length(path, len(census.copies))
    if reader.fingerprint and tokenizer is not None and reader.fingerprint != fingerprint(tokenizer):
        raise VocabError(
            f"{path} was built for another tokenizer, {reader.tokenizer_name or reader.fingerprint}. "
            "Build one for this tokenizer with `radiance-hooks vocab build`"
        )
    if not census.copies:
        raise VocabError(f"{path} lists no ids")
    if not reader.fingerprint:  # with one, we wrote the list
        arrays.refuse_other_numbers(path, census, size, reader.is_array)
    for token, place in census.first_places.items():
        if not 0 <= token < size:
            hint = ". Was the list built for another tokenizer?" if token > 0 else ""
            raise VocabError(
                f"{path}, {reader.unit} {place}: the id {token} is outside the vocabulary, 0 to {size - 1}{hint}"
            )
    return list(census.copies)


class _Reader:
    """Gives a list's ids a batch at a time. What its header says is known once all are read."""

    def __init__(self, path: Path) -> None:
        try:
            with path.open("rb") as file:
                content = file.read(LARGEST_FILE + 1)
        except OSError as error:
            raise VocabError(f"cannot read the vocabulary list {path}: {error.strerror}") from None
        if len(content) > LARGEST_FILE:
            raise VocabError(f"{path} is over {LARGEST_FILE >> 20} MiB, too large for a vocabulary list")
        self._path, self._content = path, content
        self.is_array = arrays.is_saved_array(content)
        if not self.is_array:
            refuse_foreign_format(path, content)
        self._is_json = not self.is_array and self._text().read(_BATCH).lstrip().startswith(("[", "{"))
        self.unit = "entry" if self.is_array or self._is_json else "line"
        self.fingerprint: str | None = None
        self.tokenizer_name = ""

    def batches(self) -> Iterator[tuple[Sequence[int], Sequence[int]]]:
        """Where some ids stand, and those ids."""
        if self.is_array or self._is_json:
            values = arrays.load(self._path, self._content) if self.is_array else self._json()
            ids = arrays.numbers_in(self._path, values)
            yield range(1, len(ids) + 1), ids
            return
        file, places = self._text(), range(1)
        while lines := file.readlines(_BATCH):
            places = range(places.stop, places.stop + len(lines))
            if _ONLY_IDS.fullmatch("".join(lines)):  # many times faster than a look at each line
                yield places, list(map(int, lines))
            else:
                found = zip(places, map(self._id_in, places, lines), strict=True)
                listed = {place: token for place, token in found if token is not None}
                yield list(listed), list(listed.values())

    def _text(self) -> io.TextIOWrapper:
        """Ids are ASCII, so a comment in another encoding does no harm."""
        return text.reader(io.BufferedReader(io.BytesIO(self._content)), errors="replace")

    def _json(self) -> Any:
        written = self._text().read()
        arrays.check_length(self._path, sum(map(written.count, ",[{")) - 1)
        try:
            return json.loads(written)
        except (ValueError, RecursionError) as error:
            raise VocabError(f"{self._path} is not valid JSON: {error}") from None

    def _id_in(self, number: int, line: str) -> int | None:
        value, _, comment = line.lstrip("\ufeff").partition("#")
        if comment:
            self._read_comment(number, comment.strip())
        if not (value := value.strip()):
            return None
        if _NUMBER.fullmatch(value):
            return int(value)
        if "\0" in value:
            raise VocabError(
                f"{self._path} holds NUL bytes: it is binary, or UTF-16 without a byte-order mark"
            )
        raise VocabError(f"{self._path}, line {number}: expected one token id, got {value[:40]!r}")

    def _read_comment(self, number: int, comment: str) -> None:
        if (header := _HEADER.fullmatch(comment)) and header[1] != str(VERSION):
            raise VocabError(
                f"{self._path} is a list of version {header[1]}, and this release reads version {VERSION}"
            )
        if named := _TOKENIZER.fullmatch(comment):
            if self.fingerprint not in (None, named[1]):
                raise VocabError(
                    f"{self._path}, line {number}: the file joins lists for different tokenizers"
                )
            self.fingerprint, self.tokenizer_name = named[1], named[2]
