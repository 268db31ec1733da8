"""Build a folder out of sight, and give it its name only when it is whole."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def staged_folder(destination: Path) -> Iterator[Path]:
    """Yield a hidden sibling of `destination`, which is renamed on success and removed on any exception.

    SIGKILL leaves the sibling behind, but not its lock, so the next run empties it and uses it again.
    """
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise FileExistsError(f"{destination} already exists, and nothing is ever overwritten")
    if destination.is_mount() or destination == Path.cwd():
        raise FileExistsError(f"{destination} cannot be replaced by a rename: name a new folder inside it")
    staging = destination.with_name(f".{destination.name}.partial")
    staging.mkdir(parents=True, exist_ok=True)
    lock = os.open(staging, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(f"another conversion is writing {destination}") from None
        try:
            work = staging / "work"
            shutil.rmtree(work, ignore_errors=True)
            work.mkdir()
            yield work
            _flush_files(work)
            work.rename(destination)
        finally:
            shutil.rmtree(staging / "work", ignore_errors=True)
            with contextlib.suppress(OSError):
                staging.rmdir()
    finally:
        os.close(lock)


def _flush_files(folder: Path) -> None:
    """A network file system may report a full disk only now."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())
