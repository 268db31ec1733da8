"""Outcomes of races, one file each, in a folder for this card and these versions beside vLLM's compile cache."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch

from radiance_hooks import __version__, whole_file
from radiance_hooks.binding import names
from radiance_kernels.gemm.plans import Plan


class Lap(NamedTuple):
    """The outcome for one bucket of token counts. Its plan is None where the proposed one has stayed."""

    tokens: int
    ours_us: float
    stock_us: float
    plan: Plan | None = None
    expand: bool = False


class Record(NamedTuple):
    laps: list[Lap]
    is_steady: bool = True  # enough to be kept

    @classmethod
    def parse(cls, laps: list[Any], is_steady: bool) -> "Record":
        return cls(
            [lap._replace(plan=lap.plan and Plan(*lap.plan)) for lap in map(Lap._make, laps)], is_steady
        )


def card_name() -> str:
    return torch.cuda.get_device_name() if names.current_platform.is_cuda_alike() else "CPU"


def folder() -> Path:
    """A slice of a card has the card's name, and fewer multiprocessors."""
    units = torch.cuda.get_device_properties().multi_processor_count if card_name() != "CPU" else 0
    setting = card_name(), units, _versions(), os.environ.get("DISABLE_MMA_V3")
    return Path(names.envs.VLLM_CACHE_ROOT, "radiance_hooks", "races", _digest(setting))


def read(key: object) -> Record | None:
    """A file that is missing or damaged only means another race."""
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        stored = json.loads(_file(key).read_bytes())
        if stored["digest"] == _digest([key, stored["record"]]):
            return Record.parse(*stored["record"])
    return None


def write(key: object, record: Record) -> None:
    """Raises `OSError`."""
    stored = {"race": key, "record": record, "digest": _digest([key, record])}
    whole_file.write(_file(key), json.dumps(stored, default=str))


def first_of_all_ranks(key: object, record: Record) -> Record:
    """The record of whichever rank on such a card got here first. No rank waits, since another may never come."""
    if not torch.distributed.is_initialized() or torch.distributed.get_world_size() == 1:
        return record
    shared = torch.distributed.distributed_c10d._get_default_store()
    name = f"radiance_hooks/{folder().name}/{_digest(key)}"
    return Record.parse(*json.loads(shared.compare_set(name, "", json.dumps(record))))


def _file(key: object) -> Path:
    return folder() / f"{_digest(key)}.json"


@functools.cache
def _versions() -> list[str]:
    found = (
        each for name in ("vllm", "torch", "triton") for each in importlib.metadata.distributions(name=name)
    )
    return [__version__, *(each.version for each in found)]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:24]
