"""The NVFP4 form of Qwen4Exp's PLE n-gram table: which tensors make it up, and whether they fit together."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from radiance_hooks.formats.checkpoint.folder import by_name
from radiance_hooks.formats.checkpoint.shards import Entry

MARK = "ngram_embedding."  # in the name of every tensor of a table
GLOBAL_SCALE = "weight_scale_2"
_MEMBER = re.compile(
    r"((?:.*\.)?ngram_embedding)\.(?:shard_(\d+)\.(weight|weight_scale)|(?:shard_(\d+)\.)?weight_scale_2)"
)
_FLOATS = ("F8_E4M3", "BF16", "F16", "F32", "F64")


class TableShard(NamedTuple):
    packed: Entry
    block_scale: Entry
    global_scale: Entry


@dataclass(frozen=True)
class Table:
    name: str
    shards: list[TableShard]
    members: list[Entry]

    @property
    def rows(self) -> int:
        return sum(shard.packed.shape[0] for shard in self.shards)

    @property
    def width(self) -> int:
        return 2 * self.shards[0].packed.shape[1]

    @property
    def per_shard_scales(self) -> bool:
        return any(shard.global_scale.name != f"{self.name}.{GLOBAL_SCALE}" for shard in self.shards)


def table_of(name: str, dtype: str) -> str | None:
    """The NVFP4 table that a tensor is part of. Shards that hold floats belong to a BF16 or FP8 table."""
    match = _MEMBER.fullmatch(name)
    return match[1] if match and not (match[3] == "weight" and dtype in _FLOATS) else None


def find_tables(entries: Iterable[Entry]) -> dict[str, Table]:
    """Every NVFP4 table among `entries`, checked as far as names, dtypes and shapes allow."""
    catalog = by_name(entry for entry in entries if MARK in entry.name)
    members: dict[str, list[Entry]] = {}
    for entry in catalog.values():
        if table := table_of(entry.name, entry.dtype):
            members.setdefault(table, []).append(entry)
    return {name: _table(name, entries, catalog) for name, entries in members.items()}


def _table(name: str, members: list[Entry], catalog: dict[str, Entry]) -> Table:
    present = {}
    for entry in catalog.values():
        if (match := _MEMBER.fullmatch(entry.name)) and match[1] == name and (number := match[2] or match[4]):
            present[int(number)] = entry
    shards: list[TableShard] = []
    for number in range(max(present, default=0) + 1):
        shard = _shard(f"{name}.shard_{number}", present.get(number, members[0]), catalog)
        if shards and shard.packed.shape[1] != (width := shards[0].packed.shape[1]):
            raise shard.packed.error(f"its shape is {list(shard.packed.shape)}, but shard 0 is {width} wide")
        shards.append(shard)
    return Table(name, shards, members)


def _shard(name: str, witness: Entry, catalog: dict[str, Entry]) -> TableShard:
    for part in f"{name}.weight", f"{name}.weight_scale":
        if part not in catalog:
            raise witness.error(f"its partner {part} is missing")
    packed, block_scale = catalog[f"{name}.weight"], catalog[f"{name}.weight_scale"]
    choices = f"{name}.{GLOBAL_SCALE}", f"{name.rpartition('.')[0]}.{GLOBAL_SCALE}"
    scales = [catalog[choice] for choice in choices if choice in catalog]
    if not scales:
        raise packed.error(f"its global scale is missing: there is neither {choices[0]} nor {choices[1]}")
    if len(scales) > 1:
        raise scales[0].error(f"it is repeated: {scales[1].name} in {scales[1].file} scales this shard too")
    for entry, dtype in (packed, "U8"), (block_scale, "F8_E4M3"), (scales[0], "F32"):
        if entry.dtype != dtype:
            raise entry.error(f"its dtype is {entry.dtype}, not {dtype}")
    if len(packed.shape) != 2 or not packed.shape[1] or packed.shape[1] % 8:
        raise packed.error(f"its shape is {list(packed.shape)}, not [rows, a multiple of 8]")
    if block_scale.shape != (shape := (packed.shape[0], packed.shape[1] // 8)):
        raise block_scale.error(f"its shape is {list(block_scale.shape)}, but its weight needs {list(shape)}")
    if math.prod(scales[0].shape) != 1:
        raise scales[0].error(f"its shape is {list(scales[0].shape)}, but it must be one number")
    return TableShard(packed, block_scale, scales[0])


def check_global_scale(entry: Entry, value: float) -> None:
    if not 0 < value < math.inf:
        raise entry.error(f"a global scale must be positive and finite, not {value}")
