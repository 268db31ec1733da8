"""What a checkpoint on disk holds, from its headers alone, and a check of its values."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from radiance_hooks.formats.checkpoint import inventory, ple
from radiance_hooks.formats.checkpoint.csf import CODEC_OF_PART, weight_names
from radiance_hooks.formats.checkpoint.csf.codec import NUMPY_DTYPES, Array, Codec, PartError, Shape
from radiance_hooks.formats.checkpoint.csf.slabs import SlabCodec
from radiance_hooks.formats.checkpoint.errors import CheckpointError
from radiance_hooks.formats.checkpoint.folder import by_name, find_shards, read_json
from radiance_hooks.formats.checkpoint.shards import Entry, Shard, read_shard

CONFIGS = ("config.json", "hf_quant_config.json")


class Scale(NamedTuple):
    """A matrix that is stored as CSF parts."""

    name: str
    codec: Codec
    parts: list[Entry]
    shape: Shape

    @property
    def flat(self) -> bool:
        """Whether slabs are stored in one dimension, which vLLM does not read."""
        return isinstance(self.codec, SlabCodec) and len(self.parts[0].shape) == 1

    def decode(self) -> Array:
        *dense, records = (np.frombuffer(part.read(), NUMPY_DTYPES[part.dtype])[None] for part in self.parts)
        try:
            patches = self.codec.patches(dense, records[0], np.array([records.size]), self.shape)
        except PartError as error:
            raise _blame(self.parts, error) from None
        return self.codec.decode(dense, patches, np.empty((2, 1, *self.shape), np.uint8))[0]


@dataclass
class Survey:
    """`problems` lists the faults in the headers. Whatever is faulty is left out of the other fields."""

    folder: Path
    shards: dict[Path, Shard] = field(default_factory=dict)
    catalog: dict[str, Entry] = field(default_factory=dict)
    scales: list[Scale] = field(default_factory=list)
    tables: list[ple.Table] = field(default_factory=list)
    configs: dict[str, dict[str, Any]] = field(default_factory=dict)
    problems: list[CheckpointError] = field(default_factory=list)
    whole_folder: bool = False  # false for a single file, of which the neighbours are no concern

    def attempt(self, step: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return step(*arguments)
        except CheckpointError as problem:
            self.problems.append(problem)
            return None


def survey(path: Path) -> Survey:
    """Read a checkpoint's folder, or one safetensors file. Raises FileNotFoundError if it is neither."""
    found = Survey(path.parent if path.is_file() else path, whole_folder=path.is_dir())
    files = found.attempt(find_shards, path)
    if files == []:
        reason = "holds no safetensors files" if path.is_dir() else "does not exist"
        raise FileNotFoundError(f"{path} {reason}")
    if files and found.whole_folder:
        found.problems += inventory.file_problems(path, files)
    found.shards = {file: shard for file in files or () if (shard := found.attempt(read_shard, file))}
    found.configs = {name: config for name in CONFIGS if (config := found.attempt(read_json, path / name))}
    entries = [entry for shard in found.shards.values() for entry in shard.entries]
    found.catalog = found.attempt(by_name, entries) or {}
    if found.problems:  # with a file unread, whole matrices would seem to lack parts
        return found
    found.attempt(inventory.check_listed_tensors, path, found.catalog)
    groups: dict[str, list[Entry]] = {}
    for entry in entries:
        name, _, leaf = entry.name.rpartition(".")
        if leaf in CODEC_OF_PART:
            groups.setdefault(name, []).append(entry)
    found.scales = [
        scale for group in groups.items() if (scale := found.attempt(_scale, *group, found.catalog))
    ]
    found.tables = list((found.attempt(ple.find_tables, entries) or {}).values())
    for table in found.tables:
        found.attempt(_check_shard_count, table, found.configs.get("config.json", {}))
    return found


def weight_of(scale: str, catalog: dict[str, Entry]) -> Entry | None:
    return next((catalog[name] for name in weight_names(scale) if name in catalog), None)


def value_checks(found: Survey) -> Iterator[tuple[int, Callable[[], object]]]:
    """Each check that only `verify` makes, with the number of bytes of tensors that it reads."""
    if found.whole_folder and not found.problems:
        yield 0, partial(inventory.check_unlisted_tensors, found.folder, found.shards, found.catalog)
    for scale in found.scales:
        yield sum(part.size for part in scale.parts), scale.decode
    for table in found.tables:
        for entry in table.members:
            if entry.dtype != "U8":  # every packed byte is valid
                yield entry.size, partial(_check_table_scale, entry)


def _check_table_scale(entry: Entry) -> None:
    if entry.dtype == "F32":
        ple.check_global_scale(entry, np.frombuffer(entry.read(), "<f4").item())
    elif any((np.frombuffer(chunk, np.uint8) & 0x7F == 0x7F).any() for chunk in entry.chunks()):
        raise entry.error("a block scale is NaN")


def _check_shard_count(table: ple.Table, config: dict[str, Any]) -> None:
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    parts, last = text.get("split_ngram_parts"), table.shards[-1].packed
    full = last.shape == table.shards[0].packed.shape  # a short shard is the table's end, whatever the count
    if isinstance(parts, int) and len(table.shards) < parts and full:
        raise last.error(f"the shards after it are missing: split_ngram_parts is {parts}")


def _scale(name: str, present: list[Entry], catalog: dict[str, Entry]) -> Scale:
    codec = CODEC_OF_PART[present[0].name.rpartition(".")[2]]
    if name in catalog:
        raise catalog[name].error(f"it is repeated: it is also stored as {codec.name} parts")
    for entry in present:
        if entry.name.rpartition(".")[2] not in codec.parts:
            raise entry.error(f"{name} also has {codec.name} parts")
    parts = []
    for suffix, dtype in codec.parts.items():
        if (part := catalog.get(f"{name}.{suffix}")) is None:
            raise present[0].error(f"its partner {name}.{suffix} is missing")
        if part.dtype != dtype:
            raise part.error(f"its dtype is {part.dtype}, not {dtype}")
        parts.append(part)
    if len(parts[-1].shape) != 1:
        raise parts[-1].error(f"its shape is {list(parts[-1].shape)}, not [n]")
    weight = weight_of(name, catalog)
    try:
        shape = codec.geometry([part.shape for part in parts[:-1]], weight.shape if weight else None)
        if weight:
            codec.check_weight(shape, weight.shape)
    except PartError as error:
        raise _blame(parts, error) from None
    return Scale(name, codec, parts, shape)


def _blame(parts: list[Entry], error: PartError) -> CheckpointError:
    return next(part for part in parts if part.name.endswith(error.part)).error(str(error))
