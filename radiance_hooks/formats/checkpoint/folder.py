"""Find a checkpoint's files, and list their tensors."""

import json
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from radiance_hooks.formats.checkpoint.errors import CheckpointError
from radiance_hooks.formats.checkpoint.shards import Entry, read_shard

INDEX = "model.safetensors.index.json"


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file; an empty one if there is no such file."""
    try:
        value = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise CheckpointError(f"{path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path}: not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{path}: expected a JSON object")
    return value


def read_index(folder: Path) -> dict[str, Path] | None:
    """Each tensor's file according to the index, if there is one."""
    path = folder / INDEX
    if not path.is_file():
        return None
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
        raise CheckpointError(f'{path}: "weight_map" must map tensor names to file names')
    files = {}
    for file, tensor in {file: tensor for tensor, file in weight_map.items()}.items():
        relative = Path(os.path.normpath(file))  # links stay unresolved: the Hub's cache is made of them
        if relative.is_absolute() or ".." in relative.parts:
            raise CheckpointError.about(tensor, file, f"{path} points outside its folder")
        files[file] = folder / relative
        if not files[file].is_file():
            raise CheckpointError.about(tensor, files[file], f"the file is missing, though {INDEX} lists it")
    return {tensor: files[file] for tensor, file in weight_map.items()}


def index_of(entries: Collection[Entry], earlier: dict[str, Any]) -> dict[str, Any]:
    """The index of `entries`, with whatever else an `earlier` index holds."""
    metadata = earlier["metadata"] if isinstance(earlier.get("metadata"), dict) else {}
    return earlier | {
        "metadata": metadata | {"total_size": sum(entry.size for entry in entries)},
        "weight_map": dict(sorted((entry.name, entry.file.name) for entry in entries)),
    }


def json_text(value: dict[str, Any]) -> str:
    return json.dumps(value, indent=2) + "\n"


def find_shards(path: Path) -> list[Path]:
    """The files that the index lists; without one, those in the folder itself or else under `tensors/`."""
    if path.is_file():
        return [path]
    if (index := read_index(path)) is not None:
        return sorted(set(index.values()))
    return glob_shards(path)


def glob_shards(folder: Path) -> list[Path]:
    """Hidden files are left out, as in vLLM: macOS puts a `._` file beside each one that it copies."""
    return sorted(folder.glob("[!.]*.safetensors")) or sorted(folder.glob("tensors/[!.]*.safetensors"))


def by_name(entries: Iterable[Entry]) -> dict[str, Entry]:
    catalog: dict[str, Entry] = {}
    for entry in entries:
        if (first := catalog.setdefault(entry.name, entry)) is not entry:
            raise entry.error(f"it is repeated: {first.file} holds it too")
    return catalog


def list_entries(files: Iterable[Path]) -> list[Entry]:
    return [entry for file in files for entry in read_shard(file).entries]
