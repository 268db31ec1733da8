"""Find shards in a subfolder. RunAI's loader looks only in the root, as the default one did before 0.35."""

from pathlib import Path
from typing import Any

import radiance_hooks
from radiance_hooks.binding import names
from radiance_hooks.formats.checkpoint.folder import INDEX, find_shards
from radiance_hooks.hooks.csf_scales.stream import HOOK
from radiance_hooks.toolkit.wrapping import Args, Kwargs, Wrapped, argument

_SAFETENSORS_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor")


def default_loader(wrapped: Wrapped, loader: Any, args: Args, kwargs: Kwargs) -> tuple[Any, ...]:
    try:
        return wrapped(*args, **kwargs)
    except (RuntimeError, FileNotFoundError) as failure:
        parameters = (
            "model_name_or_path",
            "subfolder",
            "revision",
            "fall_back_to_pt",
            "allow_patterns_overrides",
        )
        model, subfolder, revision, _, patterns = (
            argument(args, kwargs, *at) for at in enumerate(parameters)
        )
        if patterns is not None or loader.load_config.load_format not in _SAFETENSORS_FORMATS:
            raise
        if not _found_too_little(failure):
            raise
        folder = _local_folder(loader, model, revision, subfolder)
        if not (files := _nested_shards(folder)):
            raise
        return str(folder), files, True, INDEX


def default_loader_before_031(wrapped: Wrapped, loader: Any, args: Args, kwargs: Kwargs) -> tuple[Any, ...]:
    """These releases do not return the index's name."""
    return default_loader(wrapped, loader, args, kwargs)[:3]


def runai_loader(wrapped: Wrapped, loader: Any, args: Args, kwargs: Kwargs) -> list[str]:
    model = argument(args, kwargs, 0, "model_name_or_path")
    if "://" in model:
        return wrapped(*args, **kwargs)
    try:
        files = wrapped(*args, **kwargs)
    except RuntimeError as failure:
        if not _found_too_little(failure):
            raise
        if not (files := _nested_shards(_local_folder(loader, model, argument(args, kwargs, 1, "revision")))):
            raise
        return files
    # It never reads the index, so with some shards in the root it would miss the rest in silence.
    folder = Path(files[0]).parent
    return (any(folder.glob("*/*.safetensors")) and _nested_shards(folder)) or files


def _found_too_little(failure: Exception) -> bool:
    return str(failure).startswith(("Cannot find any", "Weight files referenced in index"))


def _nested_shards(folder: Path) -> list[str]:
    """All the shards, if any of them is in a subfolder."""
    files = find_shards(folder)
    if all(file.parent == folder for file in files):
        return []
    radiance_hooks.fired(HOOK, site="subfolder", shards=len(files))
    return [str(file) for file in files]


def _local_folder(loader: Any, model: str, revision: str | None, subfolder: str | None = None) -> Path:
    """Where the loader has just looked. For a Hub model, that is a snapshot already in the cache."""
    model = names.maybe_download_from_modelscope(model, revision) or model
    if not Path(model).is_dir():
        config = loader.load_config
        where = {"cache_dir": config.download_dir, "revision": revision, "subfolder": subfolder}
        names.download_safetensors_index_file_from_hf(model, INDEX, **where)
        model = names.download_weights_from_hf(
            model, allow_patterns=["*.safetensors"], ignore_patterns=config.ignore_patterns, **where
        )
    return Path(model, subfolder or "")
