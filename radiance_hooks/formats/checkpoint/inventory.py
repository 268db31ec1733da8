"""Whether a folder's files, their numbering and its index agree with each other."""

import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from radiance_hooks.formats.checkpoint import numbering
from radiance_hooks.formats.checkpoint.errors import CheckpointError
from radiance_hooks.formats.checkpoint.folder import (
    INDEX,
    index_of,
    json_text,
    list_entries,
    read_index,
    read_json,
)
from radiance_hooks.formats.checkpoint.shards import Entry, read_shard


def file_problems(folder: Path, files: Collection[Path]) -> Iterator[CheckpointError]:
    """`files` are those that a loader would read. An index that is there has been read without an error."""
    indexed = (folder / INDEX).is_file()
    if os.path.lexists(folder / INDEX) and not indexed:
        yield CheckpointError(f"{folder / INDEX}: the index is a broken link, or not a file")
    for file in files:
        if file.with_name(f"{file.name}.aria2").exists():  # aria2 gives a file its full size at the start
            yield CheckpointError(f"{file}: its download is unfinished, as {file.name}.aria2 shows")
    series = {name.series for file in files if (name := numbering.parse(file))}
    ignored = [f for f in unread_files(folder, files) if (n := numbering.parse(f)) and n.series in series]
    for file in filter(_may_hold_tensors, ignored):  # an index has no way to list an empty shard
        cause = f"{INDEX} does not list it" if indexed else "the other shards are in another folder"
        yield CheckpointError(f"{file}: vLLM would not load this shard, because {cause}")
    problems = list(numbering.problems([*files, *ignored], indexed))
    if problems and indexed and _was_converted(folder, files):
        problems = list(numbering.problems([*files, *ignored], indexed, allow_gaps=True))
    yield from problems


def _was_converted(folder: Path, files: Collection[Path]) -> bool:
    """Whether the folder is as `convert` leaves it. Stored copies may lack a shard that it had emptied."""
    try:
        entries, index = list_entries(files), read_json(folder / INDEX)
    except CheckpointError:
        return False
    has_scales = any(".weight_scale" in entry.name and entry.dtype in ("U8", "F8_E4M3") for entry in entries)
    return has_scales and (folder / INDEX).read_bytes() == json_text(index_of(entries, index)).encode()


def _may_hold_tensors(file: Path) -> bool:
    try:
        return bool(read_shard(file).entries)
    except CheckpointError:
        return True


def unread_files(folder: Path, files: Collection[Path]) -> list[Path]:
    """The safetensors files that lie where shards are kept, but that a loader would not read."""
    folders = {folder, folder / "tensors", *(file.parent for file in files)}
    read = {os.path.realpath(file) for file in files}
    found = (file for place in sorted(folders) for file in sorted(place.glob("[!.]*.safetensors")))
    return [file for file in found if os.path.realpath(file) not in read]


def check_listed_tensors(folder: Path, catalog: Mapping[str, Entry]) -> None:
    for name, file in (read_index(folder) or {}).items():
        if name not in catalog:
            raise CheckpointError.about(name, file, f"it is missing, though {INDEX} lists it")
        if catalog[name].file != file:
            raise catalog[name].error(f"{INDEX} lists it under {file.name}")


def check_unlisted_tensors(folder: Path, files: Collection[Path], catalog: Mapping[str, Entry]) -> None:
    """Files that are not called `model...`, such as an adapter or Mistral's own copy, are no part of the model."""
    if (index := read_index(folder)) is None:
        return
    others = [file for file in unread_files(folder, files) if file.name.startswith("model")]
    entries = [*catalog.values(), *(entry for file in others for entry in read_shard(file).entries)]
    if unlisted := [entry for entry in entries if entry.name not in index]:
        more = f", nor {len(unlisted) - 1:,} more" * (len(unlisted) > 1)
        raise unlisted[0].error(f"{INDEX} does not list it{more}")


def notes(folder: Path, files: Collection[Path], catalog: Mapping[str, Entry]) -> Iterator[str]:
    """What is odd, but also occurs in published checkpoints that are whole."""
    for file in unread_files(folder, files):
        yield f"{file} is not checked, because vLLM would not load it with the other files"
    if any(numbering.problems(files, indexed=True)) and _was_converted(folder, files):
        yield (
            "the shards' numbers leave a gap, which `convert` can have left when it emptied a shard. The files "
            "match the index, but if the input of that conversion lacked a shard, so does this copy"
        )
    metadata = read_json(folder / INDEX).get("metadata")
    stated = metadata.get("total_size") if isinstance(metadata, dict) else None
    size = sum(entry.size for entry in catalog.values())
    if type(stated) is int and stated not in (0, size, sum(file.stat().st_size for file in files)):
        yield f"{INDEX} gives a total_size of {stated:,} bytes, but the tensors have {size:,}"
