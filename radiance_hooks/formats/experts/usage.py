"""Merges statistics files, and answers questions about the result."""

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

from radiance_hooks.formats.experts import stats_file
from radiance_hooks.formats.experts.stats_file import Layer, Record, StatisticsError

_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")


@dataclass
class Usage:
    """One layer, summed over ranks and runs."""

    name: str
    part: str
    counts: list[int]
    weights: list[float]
    tokens: int = 0
    served: int = 0
    reasons: list[str] = field(default_factory=list)

    @property
    def counted(self) -> bool:
        return any(self.counts)

    @property
    def label(self) -> str:
        """The layer's number, where its name holds one."""
        numbers = re.findall(r"(?<![^.])\d+(?![^.])", self.name)
        return ("draft " if self.part == "draft" else "") + (".".join(numbers) or self.name)

    @property
    def note(self) -> str | None:
        """Why the layer has no counts, or too few."""
        if not self.counted:
            return "not counted: " + ("; ".join(self.reasons) or "no token was routed to an expert")
        if self.tokens < self.served:
            cause = "; ".join(self.reasons) or "the rest bypassed vLLM's router, or a rank's file is missing"
            return f"only {self.tokens:,} of {self.served:,} tokens were counted: {cause}"
        return None

    def shares(self, by_weight: bool = False) -> list[float]:
        values = self._values(by_weight)
        total = sum(values) or 1
        return [value / total for value in values]

    def imbalance(self, by_weight: bool = False) -> float:
        """The busiest expert's load over the mean load."""
        return max(self.shares(by_weight)) * len(self.counts)

    def cold(self, below: float, by_weight: bool = False) -> list[int]:
        """The experts with no load, or with less than `below` times the mean."""
        shares = self.shares(by_weight)
        return [expert for expert, share in enumerate(shares) if not share or share * len(shares) < below]

    def covering(self, share: float, by_weight: bool = False) -> list[int]:
        """The fewest experts that carry `share` of the load, busiest first."""
        values = self._values(by_weight)
        order = sorted((e for e, value in enumerate(values) if value), key=lambda e: -values[e])
        running = list(accumulate(Fraction(values[expert]) for expert in order))  # exact: 9 of 10 is 0.9
        wanted = Fraction(str(share)) * running[-1] if running else 0
        return order[: 1 + sum(carried < wanted for carried in running)]

    def _values(self, by_weight: bool) -> Sequence[float]:
        return [max(weight, 0) for weight in self.weights] if by_weight else self.counts


@dataclass(frozen=True)
class Merged:
    records: list[Record]
    layers: list[Usage]


class _LayersOnDisk(Sequence[Layer]):
    """A record's layers, read only if somebody asks. Those of a month's files would fill gigabytes."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @cached_property
    def _layers(self) -> Sequence[Layer]:
        return _read_again(self._path).layers

    def __getitem__(self, index: Any) -> Any:
        return self._layers[index]

    def __len__(self) -> int:
        return len(self._layers)


def load(paths: Sequence[Path], models: Sequence[str] = ()) -> Merged:
    """Merge the files in `paths` and below them. `models` selects, and allows several names to be merged.

    A first pass chooses the files, and a second adds them up, so only one file's counts are held at a time.
    """
    found = _newest_copies(paths)
    names = sorted({record.model for record in found.values()})
    if absent := sorted(set(models) - set(names)):
        raise StatisticsError(f"no statistics of the model {absent[0]!r}. There are: {', '.join(names)}")
    if len(names) > 1 and not models:
        raise StatisticsError(
            f"the files come from {len(names)} models: {', '.join(names)}. "
            "Choose one with --model, or repeat --model to merge copies of one model"
        )
    chosen = {path: record for path, record in found.items() if record.model in (models or names)}
    records, totals = [], _Totals()
    for path, record in chosen.items():
        if path.is_file():
            record = _read_again(path)  # a running server may have replaced it since
        totals.add(path, record)
        records.append(replace(record, layers=_LayersOnDisk(path)) if path.is_file() else record)
    return Merged(records, totals.in_order())


def _newest_copies(paths: Sequence[Path]) -> dict[Path, Record]:
    """A file holds running totals, so of several copies only the latest may count."""
    newest: dict[str, tuple[Path, Record]] = {}
    for path in paths:
        if not path.exists():
            raise StatisticsError(f"{path}: no such file or folder")
        files = [file for file in sorted(path.rglob("*.[jJ][sS][oO][nN]")) if not file.name.startswith(".")]
        for packed in sorted(path.rglob("experts-*.json.*")):
            if packed.suffix in _COMPRESSED and not packed.with_suffix("").exists():
                raise StatisticsError(f"{packed} is compressed. Unpack it, or move it out of {path}")
        records = [
            (file, record) for file in (files if path.is_dir() else [path]) if (record := _read(file, path))
        ]
        if not records:
            raise StatisticsError(
                f"{path} holds no expert statistics. Start vLLM with RADIANCE_HOOK_EXPERT_STATS__DIR set"
            )
        for file, record in records:
            if record.id not in newest or record.written > newest[record.id][1].written:
                newest[record.id] = file, record
    return dict(newest.values())


def _read(file: Path, named: Path) -> Record | None:
    try:
        return stats_file.read(file, with_layers=not file.is_file())  # a pipe cannot be read twice
    except StatisticsError as error:
        stranger = file != named and not file.name.startswith("experts-")
        cause = error.__cause__
        # It cannot be read, and nothing says that it is ours.
        if stranger and cause and (isinstance(cause, OSError) or not stats_file.holds_statistics(file)):
            return None
        raise


def _read_again(path: Path) -> Record:
    if (record := stats_file.read(path)) is None:
        raise StatisticsError(f"{path} no longer holds expert statistics")
    return record


class _Totals:
    def __init__(self) -> None:
        self._layers: dict[tuple[str, str], Usage] = {}

    def add(self, path: Path, record: Record) -> None:
        for layer in record.layers:
            empty = Usage(layer.name, layer.part, [0] * layer.experts, [0.0] * layer.experts)
            usage = self._layers.setdefault((layer.part, layer.name), empty)
            if len(usage.counts) != layer.experts:
                raise StatisticsError(
                    f"{path}: {layer.name} has {layer.experts} experts, and {len(usage.counts)} in an earlier file"
                )
            usage.served += layer.served
            if layer.reason and layer.reason not in usage.reasons:
                usage.reasons.append(layer.reason)
            if layer.counts is not None and layer.weights is not None:
                usage.tokens += layer.tokens
                usage.counts = list(map(operator.add, usage.counts, layer.counts))
                usage.weights = list(map(operator.add, usage.weights, layer.weights))

    def in_order(self) -> list[Usage]:
        return sorted(self._layers.values(), key=lambda usage: (usage.part == "draft", _natural(usage.name)))


def _natural(name: str) -> list[str | int]:
    return [int(piece) if at % 2 else piece for at, piece in enumerate(re.split(r"([0-9]+)", name))]
