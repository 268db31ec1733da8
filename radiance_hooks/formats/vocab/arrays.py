"""The numbers in a list that a program saved, and whether they are token ids at all."""

import io
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from radiance_hooks.formats.vocab.errors import VocabError

MOST_ENTRIES = 1 << 20  # four times the largest vocabulary in use
_MOST_JOINED_LISTS = 8


class Census:
    """What a list's numbers are like. Its memory grows only with those that differ."""

    def __init__(self) -> None:
        self.copies: Counter[int] = Counter()
        self.first_places: dict[int, int] = {}
        self.never_falls = True
        self._last: list[int] = []

    def add(self, places: Sequence[int], numbers: Sequence[int]) -> None:
        self.copies.update(numbers)
        if len(self.copies) > len(self.first_places):
            for place, number in zip(places, numbers, strict=True):
                self.first_places.setdefault(number, place)
        if self.never_falls:
            joined = [*self._last, *numbers]
            self.never_falls, self._last = joined == sorted(joined), joined[-1:]


def is_saved_array(content: bytes) -> bool:
    """NumPy's format, or torch's zip archive or older pickle."""
    is_torch_zip = content.startswith(b"PK\x03\x04") and b"data.pkl" in content
    return is_torch_zip or content.startswith((b"\x93NUMPY", b"\x80"))


def load(path: Path, content: bytes) -> Any:
    """What a .npy or .pt file holds. Neither may run code."""
    try:
        if content.startswith(b"\x93NUMPY"):
            import numpy as np

            return np.load(io.BytesIO(content), allow_pickle=False)
        import torch

        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged archive raises nearly anything
        raise VocabError(
            f"{path} is damaged, or holds more than a tensor or a list of ids ({type(error).__name__})"
        ) from None


def numbers_in(path: Path, value: Any) -> Sequence[int]:
    """The whole numbers in a list, array or tensor. EAGLE-3's mapping, under its name `d2t`, is decoded."""
    if isinstance(value, dict) and "d2t" in value:
        return [position + offset for position, offset in enumerate(numbers_in(path, value["d2t"]))]
    if hasattr(value, "tolist"):
        check_length(path, math.prod(value.shape))
        value = value.tolist()
    if not isinstance(value, list | tuple):
        raise VocabError(f"{path} must hold a flat list of token ids, not a {type(value).__name__}")
    check_length(path, len(value))
    for number, entry in enumerate(value, 1):
        if type(entry) is not int:
            hint = ". If it is a mask, save the positions that are set" * (type(entry) is bool)
            raise VocabError(f"{path}, entry {number}: expected a token id, got {repr(entry)[:40]}{hint}")
    return value


def check_length(path: Path, entries: int) -> None:
    if entries > MOST_ENTRIES:
        raise VocabError(f"{path} has over {MOST_ENTRIES:,} entries, too many for a vocabulary list")


def refuse_other_numbers(path: Path, census: Census, size: int, is_array: bool) -> None:
    """Offsets, masks and counts all lie in the range of ids. Their repeats give them away."""
    copies, length = census.copies, census.copies.total()
    commonest, repeats = copies.most_common(1)[0]
    # Text lists are often joined and sorted with their repeats left in. Many ids are then in all of them.
    in_all = sum(count == repeats for count in copies.values())
    could_be_joined = repeats <= 2 or (repeats <= _MOST_JOINED_LISTS and in_all > len(copies) / 100)
    could_be_ids = repeats == 1 if is_array else could_be_joined
    if not could_be_ids and census.never_falls:
        raise VocabError(
            f"{path} seems to hold EAGLE-3's d2t offsets and not token ids: the numbers never fall, and "
            f"{commonest} appears {repeats:,} times. "
            'If so, save it as {"d2t": offsets}, or add its position to each number. '
            "If they are ids, list each one once"
        )
    is_mask = length > 2 and copies.keys() <= {0, 1}
    if is_mask or (0.9 * size <= length <= 1.1 * size and len(copies) < length / 4):
        raise VocabError(
            f"{path} seems to hold a {'mask' if is_mask else 'count for each token'} and not token ids: only "
            f"{len(copies):,} of its {length:,} numbers differ. List the wanted ids, each one once"
        )
