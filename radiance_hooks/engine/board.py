"""Figures that a process posts for the API process to read, so that a scrape of /metrics never interrupts a step.

They are in a file without a name, which goes away with its process. Others on the host open it through /proc.
"""

import contextlib
import json
import os
import threading
from typing import IO, Any

Figures = dict[str, dict[str, Any]]  # by topic, then by key

_figures: Figures = {}
_file: IO[bytes] | None = None
_lock = threading.RLock()


def post(topic: str, key: str, value: Any) -> None:
    """Takes microseconds, but is meant for what changes seldom."""
    with _lock:
        _figures.setdefault(topic, {})[key] = value
        _write()


def is_open() -> bool:
    return _file is not None


def address() -> dict[str, Any] | None:
    """What `read` needs. None if there is no folder for temporary files."""
    import tempfile

    global _file
    with _lock, contextlib.suppress(OSError):
        _file = _file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        _write()
        return {"path": f"/proc/{os.getpid()}/fd/{_file.fileno()}", "identity": _identity(_file.fileno())}
    return None


def read(address: dict[str, Any]) -> Figures | None:
    """None if the process has ended, is on another host or in another container, or is just writing."""
    with contextlib.suppress(OSError, ValueError):
        if _identity(address["path"]) == address["identity"]:  # the pid may be another process's here
            with open(address["path"], "rb") as file:
                return json.loads(file.readline())
    return None


def forked() -> None:
    """A child must not write into its parent's file."""
    global _file, _lock
    _file, _lock = None, threading.RLock()
    _figures.clear()


def _write() -> None:
    if _file is not None:
        with contextlib.suppress(OSError):  # whatever a longer text leaves behind comes after the line's end
            os.pwrite(_file.fileno(), json.dumps(_figures).encode() + b"\n", 0)


def _identity(file: str | int) -> str:
    status = os.stat(file)
    return f"{os.uname().nodename} {status.st_dev} {status.st_ino}"
