"""The statistics file: one worker's totals since it started. docs/expert-stats.md describes the fields."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from radiance_hooks import text, whole_file

FORMAT = "radiance_hooks.expert_stats"
VERSION = 1  # new fields may be added within a version; a changed meaning needs a new one
PARTS = ("target", "draft")
_MOST_EXPERTS = 1 << 20
_LARGEST_COUNT, _LARGEST_WEIGHT = 1 << 63, 2.0**63  # the counters have 64 bits


class StatisticsError(ValueError):
    """Statistics cannot be read or merged. The message names the file and the cause."""


@dataclass(frozen=True)
class Layer:
    """`counts` and `weights` are None, never zeros, where nothing was counted; `reason` then says why."""

    name: str
    part: str
    experts: int
    tokens: int
    served: int
    counts: list[int] | None
    weights: list[float] | None
    reason: str | None


@dataclass(frozen=True)
class Record:
    id: str
    run_id: str
    model: str
    started: str
    written: str
    complete: bool
    origin: dict[str, Any]
    layers: Sequence[Layer]


def write(path: Path, record: Record) -> None:
    """Replace `path` in one step: a reader, a crash or a full disk finds the old file or the new one."""
    content = {"format": FORMAT, "version": VERSION, **vars(record), "layers": list(map(vars, record.layers))}
    whole_file.write(path, json.dumps(content, separators=(",", ":"), allow_nan=False) + "\n")


def holds_statistics(path: Path) -> bool:
    """Whether a file names our format, even if it is too damaged to be read."""
    return path.is_file() and FORMAT in text.decode(path.read_bytes(), "replace")


def read(path: Path, with_layers: bool = True) -> Record | None:
    """The record in `path`, or None if the file holds some other JSON."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise StatisticsError(f"{path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise StatisticsError(f"{path}: not valid JSON ({error})") from error
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        return None
    if type(content.get("version")) is not int:
        raise StatisticsError(f"{path}: version must be a whole number, not {content.get('version')!r:.40}")
    if content["version"] != VERSION:
        raise StatisticsError(
            f"{path}: its format version is {content['version']}, and this release reads {VERSION}. "
            "Upgrade radiance-hooks"
        )
    fields = _fields(content, Record, str(path))
    entries = fields["layers"] if with_layers else ()
    layers = [_layer(entry, f"{path}: layers[{at}]") for at, entry in enumerate(entries)]
    if len({(layer.part, layer.name) for layer in layers}) != len(layers):
        raise StatisticsError(f"{path}: a layer is listed twice")
    return dataclasses.replace(Record(**fields), layers=layers)


_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("id", "run_id", "model", "started", "written", "name", "part"), (str,)),
    **dict.fromkeys(("experts", "tokens", "served"), (int,)),
    **dict.fromkeys(("counts", "weights"), (list, type(None))),
    "reason": (str, type(None)),
    "complete": (bool,),
    "origin": (dict,),
    "layers": (list,),
}


def _fields(content: Any, kind: type, where: str) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise StatisticsError(f"{where}: expected an object, not {content!r:.40}")
    fields = {field.name: content.get(field.name) for field in dataclasses.fields(kind)}
    for name, value in fields.items():
        if type(value) not in _TYPES[name] or (type(value) is int and value < 0):
            problem = f"cannot be {value!r:.40}" if name in content else "is missing"
            raise StatisticsError(f"{where}: {name} {problem}")
    return fields


def _layer(entry: Any, where: str) -> Layer:
    layer = Layer(**_fields(entry, Layer, where))
    if layer.part not in PARTS:
        raise StatisticsError(f"{where}: part must be {' or '.join(PARTS)}, not {layer.part!r}")
    if not 0 < layer.experts <= _MOST_EXPERTS:
        raise StatisticsError(f"{where}: experts cannot be {layer.experts}")
    if layer.counts is None and layer.weights is None:
        return layer
    if len(layer.counts or ()) != layer.experts or len(layer.weights or ()) != layer.experts:
        raise StatisticsError(f"{where}: counts and weights must each hold {layer.experts} numbers")
    for count in layer.counts or ():
        if type(count) is not int or not 0 <= count < _LARGEST_COUNT:
            raise StatisticsError(f"{where}: a count cannot be {count!r:.40}")
    numbers = float, int
    for weight in layer.weights or ():
        if type(weight) not in numbers or not abs(weight) < _LARGEST_WEIGHT:
            raise StatisticsError(f"{where}: a weight cannot be {weight!r:.40}")
    return layer
