"""Copy a checkpoint, storing its block scales as CSF or plainly. One matrix is in memory at a time."""

import copy
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from radiance_hooks.formats.checkpoint import modelopt, numbering, ple
from radiance_hooks.formats.checkpoint.csf import CODECS
from radiance_hooks.formats.checkpoint.csf.codec import Array, Codec
from radiance_hooks.formats.checkpoint.folder import INDEX, index_of, json_text, read_json
from radiance_hooks.formats.checkpoint.shards import Entry, append, write_shard
from radiance_hooks.formats.checkpoint.staging import staged_folder
from radiance_hooks.formats.checkpoint.survey import Scale, Survey, weight_of

PLAIN = "plain"


class Change(NamedTuple):
    """One scale matrix, and the codec that it is to have: None for plain."""

    name: str
    stored: Scale | Entry
    codec: Codec | None

    @property
    def inputs(self) -> list[Entry]:
        return self.stored.parts if isinstance(self.stored, Scale) else [self.stored]


class Conversion(NamedTuple):
    converted: int
    left_plain: int  # FP4 scales whose shape the encoding cannot store
    size: int


def convert(
    source: Path,
    found: Survey,
    destination: Path,
    target: str,
    advance: Callable[[int], None] = lambda size: None,
) -> Conversion:
    """Write `destination`, with every shard in its root, where any vLLM finds them.

    `target` is `plain`, `csf` or `csf_32x2_v1`; MXFP4 scales have one encoding, and take it for either.
    `advance` is told of the input's bytes as they are dealt with.
    """
    if found.problems:
        raise found.problems[0]
    destination = destination.resolve()
    if destination.is_relative_to(source.resolve()):
        raise ValueError(f"{destination} is the input or lies inside it; the input is never written to")
    if (clash := Counter(file.name for file in found.shards).most_common(1)[0])[1] > 1:
        raise ValueError(f"several shards are called {clash[0]}, and they cannot share one folder")
    changes = list(_changes(found, target))
    left_plain = sum(change.codec is None for change in changes) if target != PLAIN else 0
    changes = [change for change in changes if change.codec or isinstance(change.stored, Scale)]
    if not changes:
        kind = "CSF scales" if target == PLAIN else "FP4 block scales (weight_scale, stored as F8_E4M3 or U8)"
        raise ValueError(f"{source} has no {kind} to convert to {target}")
    with staged_folder(destination) as folder:
        written = _write_shards(found, changes, folder, advance)
        size = sum(entry.size for entry in written.values())
        if source.is_dir():
            _copy_other_files(found, folder)
        configs = copy.deepcopy(found.configs)
        codecs = {scale.name: scale.codec for scale in found.scales} | {c.name: c.codec for c in changes}
        encoded = [name for name, codec in codecs.items() if codec and codec.name == target]
        modelopt.declare(configs.values(), target, encoded)
        for name, config in configs.items():
            if config != found.configs[name]:
                (folder / name).write_text(json_text(config))
        (folder / INDEX).write_text(json_text(index_of(written.values(), read_json(source / INDEX))))
    return Conversion(len(changes), left_plain, size)


def _changes(found: Survey, target: str) -> Iterator[Change]:
    def codec_for(dtype: str) -> Codec:
        return CODECS["mxfp4_csf" if dtype == "U8" else target]

    for scale in found.scales:
        codec = None if target == PLAIN else codec_for(scale.codec.dtype)
        if codec is not scale.codec or scale.flat:
            yield Change(scale.name, scale, codec if codec and codec.fits(*scale.shape) else None)
    for name, entry in found.catalog.items() if target != PLAIN else ():
        # vLLM reads a PLE table's scales as they are.
        if name.endswith(".weight_scale") and entry.dtype in ("U8", "F8_E4M3") and ple.MARK not in name:
            codec, weight = codec_for(entry.dtype), weight_of(name, found.catalog)
            if weight and weight.dtype == "U8" and codec.shape_of_weight(weight.shape) == entry.shape:
                yield Change(name, entry, codec if codec.fits(*entry.shape) else None)


def _write_shards(
    found: Survey, changes: list[Change], folder: Path, advance: Callable[[int], None]
) -> dict[str, Entry]:
    replaced = {entry.name for change in changes for entry in change.inputs}
    homes = {change.inputs[0].file for change in changes}
    homes |= {entry.file for entry in found.catalog.values() if entry.name not in replaced}
    names = numbering.names_without(found.shards, found.shards.keys() - homes)
    written: dict[str, Entry] = {}
    for file, shard in found.shards.items():
        # A header needs every size, so the new tensors wait in a scratch file until all are made.
        with tempfile.NamedTemporaryFile(dir=folder) as scratch:
            entries = [entry for entry in shard.entries if entry.name not in replaced]
            for change in changes:
                if change.inputs[0].file == file:
                    entries += _apply(change, scratch)
                    advance(sum(entry.size for entry in change.inputs))
            if entries:
                path = folder / names[file]
                write_shard(
                    path, entries, shard.metadata, lambda e, size: advance(size * (e.file in found.shards))
                )
                written |= {entry.name: entry._replace(file=path) for entry in entries}
    return written


def _apply(change: Change, scratch: IO[bytes]) -> list[Entry]:
    name, stored, codec = change
    matrix: Array
    if isinstance(stored, Scale):
        matrix, dtype = stored.decode(), stored.codec.dtype
    else:
        matrix, dtype = np.frombuffer(stored.read(), np.uint8).reshape(stored.shape), stored.dtype
    if codec is None:
        return [append(scratch, name, dtype, matrix.shape, matrix.tobytes())]
    parts = zip(codec.parts.items(), codec.encode(matrix), strict=True)
    return [
        append(scratch, f"{name}.{part}", kind, array.shape, array.tobytes()) for (part, kind), array in parts
    ]


def _copy_other_files(found: Survey, folder: Path) -> None:
    for parent, folders, files in os.walk(found.folder, followlinks=True):
        here = Path(parent)
        # Not into hidden folders, nor along a link that leads back up.
        folders[:] = [
            name
            for name in folders
            if name[0] != "." and not here.resolve().is_relative_to((here / name).resolve())
        ]
        for path in (here / name for name in files if name[0] != "."):
            target = folder / path.relative_to(found.folder)
            if path.is_file() and path not in found.shards and not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target)
