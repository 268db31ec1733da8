"""What the names of a checkpoint's files say about each other, as in `model-00003-of-00004.safetensors`."""

import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from radiance_hooks.formats.checkpoint.errors import CheckpointError

_NUMBERED = re.compile(r"(.*?)([0-9]+)([-_]of[-_])([0-9]+)(.*)", re.DOTALL)
_WITHOUT_TOTAL = re.compile(r"(.*?[-_.])([0-9]+)()()(\.safetensors)", re.DOTALL)


class Name(NamedTuple):
    """The pieces of a numbered file's name. Some names give no `total`."""

    prefix: str
    number: str
    of: str
    total: str
    suffix: str

    @property
    def series(self) -> tuple[str, str, str]:
        return self.prefix, self.of, self.suffix

    def numbered(self, number: int) -> "Name":
        return self._replace(number=str(number).zfill(len(self.number) if self.number[0] == "0" else 0))

    def __str__(self) -> str:
        return "".join(self)


def parse(file: Path) -> Name | None:
    match = _NUMBERED.fullmatch(file.name) or _WITHOUT_TOTAL.fullmatch(file.name)
    return Name(*match.groups()) if match else None


def problems(files: Iterable[Path], indexed: bool, allow_gaps: bool = False) -> Iterator[CheckpointError]:
    """The gaps and contradictions in each series of files. Names without a total count only with no index."""
    for series in _series(files):
        (file, name), *_ = series.items()
        if other := next((f for f, n in series.items() if int(n.total or 0) != int(name.total or 0)), None):
            yield CheckpointError(f"{file} and {other.name} belong to different sets of shards")
            continue
        numbers = {int(name.number) for name in series.values()}
        if name.total:
            # Most series start at 1. Of those that start at 0, some end at the total and some before it.
            first, last = (0, int(name.total) - 1) if 0 in numbers else (1, int(name.total))
            for stray in (f for f, n in series.items() if int(n.number) > int(name.total)):
                yield CheckpointError(f"{stray}: its number is beyond its own count of shards")
        elif indexed:
            continue
        else:
            first, last = min(numbers), max(numbers)
        if allow_gaps:
            continue
        if (gap := next((n for n in range(first, last + 1) if n not in numbers), None)) is not None:
            more = last - first - sum(first <= number <= last for number in numbers)
            yield CheckpointError(
                f"{file.with_name(str(name.numbered(gap)))}: the file is missing"
                + f", with {more} more of its set" * bool(more)
                + ". Download it again, or renumber the other files if it was removed on purpose"
            )


def names_without(files: Collection[Path], dropped: Collection[Path]) -> dict[Path, str]:
    """The name of each file that is kept. A series that loses a file is numbered again, to leave no gap."""
    names = {file: file.name for file in files if file not in dropped}
    for series in _series(files):
        kept = [file for file in series if file not in dropped]
        for number, file in enumerate(kept if len(kept) < len(series) else (), 1):
            name = series[file].numbered(number)
            names[file] = str(name._replace(total=name.total and str(len(kept)).zfill(len(name.total))))
    return names


def _series(files: Iterable[Path]) -> list[dict[Path, Name]]:
    found: dict[tuple[str, str, str], dict[Path, Name]] = {}
    names = [(file, name) for file in files if (name := parse(file))]
    for file, name in sorted(names, key=lambda pair: int(pair[1].number)):
        found.setdefault(name.series, {})[file] = name
    return list(found.values())
