"""Token counts of a corpus, the ranking that they give, and how much of held-out text a ranking covers."""

import itertools
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from radiance_hooks.formats.vocab.list_file import special_ids

Counts = NDArray[np.int64]
HELD_OUT = 10  # one passage in this many
_BATCH = 256  # passages


class Tally:
    """Its memory is two counters for each token, however long the text is.

    `vocab_size` is the model's. A tokenizer may have added tokens beyond it, which no list may name.
    """

    def __init__(self, tokenizer: Any, vocab_size: int | None = None) -> None:
        self.tokenizer = tokenizer
        self.size = max(tokenizer.get_vocab().values()) + 1
        self.vocab_size = vocab_size or self.size
        self.listable = min(self.size, self.vocab_size)
        self.kept, self.held_out = np.zeros(self.size, np.int64), np.zeros(self.size, np.int64)

    @property
    def total(self) -> Counts:
        return self.kept + self.held_out

    def add(self, passages: Iterable[str]) -> None:
        """A passage's content decides whether it is held out, so a repeated one never tests itself."""
        remaining = iter(passages)
        while batch := list(itertools.islice(remaining, _BATCH)):
            encoded = self.tokenizer(batch, add_special_tokens=False, verbose=False)["input_ids"]
            for passage, ids in zip(batch, encoded, strict=True):
                counts = self.kept if zlib.crc32(passage.encode()) % HELD_OUT else self.held_out
                np.add.at(counts, np.asarray(ids, np.int64), 1)

    def ranking(self, counts: Counts) -> list[int]:
        """Special tokens, then the others by count. Ties go to the lower id, which BPE gives to commoner tokens."""
        priority = counts.copy()
        priority[special_ids(self.tokenizer)] = np.iinfo(np.int64).max
        return np.argsort(-priority[: self.listable], kind="stable").tolist()

    def held_out_coverage(self, sizes: Iterable[int]) -> dict[int, float | None]:
        """For each size, the coverage of a list made without the held-out text. None if there is none of it."""
        ranking = self.ranking(self.kept)
        return {size: coverage(ranking[:size], self.held_out) for size in sizes}


def coverage(ids: Iterable[int], counts: Counts) -> float | None:
    known = [token for token in ids if token < len(counts)]  # a model pads its vocabulary
    return float(counts[known].sum() / counts.sum()) if counts.any() else None
