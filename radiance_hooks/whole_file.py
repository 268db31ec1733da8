"""Writes output files whole or not at all: a reader, a crash or a full disk finds the old file or the new one."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/")


def write(path: Path, content: str | bytes, *, overwrite: bool = True) -> None:
    """Write one file, as `write_all` does."""
    write_all({path: content}, overwrite=overwrite)


def write_all(files: Mapping[Path, str | bytes], *, overwrite: bool = True) -> None:
    """Write files that belong together. None is replaced until all of them are on disk.

    Text is written as UTF-8, and missing folders are made. A file keeps its permissions, and a symbolic link
    keeps pointing to it. A pipe or a device is written directly. The `filename` of an OSError is the path
    that the caller gave.
    """
    with contextlib.ExitStack() as cleanup:
        drafts = {}
        for path, content in files.items():
            data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
            with _errors_naming(path):
                if not overwrite and os.path.lexists(path):
                    raise OSError(errno.EEXIST, os.strerror(errno.EEXIST))
                if _is_stream(path):
                    with path.open("ab") as stream:
                        stream.write(data)
                    continue
                target = Path(os.path.realpath(path))
                draft = target.with_name(f".{target.name[:40]}.{os.urandom(6).hex()}.tmp")
                cleanup.callback(_discard, draft)
                _write_draft(draft, target, data)
                drafts[path] = draft, target
        for path, (draft, target) in drafts.items():
            with _errors_naming(path):
                draft.replace(target)


def _is_stream(path: Path) -> bool:
    """A folder also counts, so that opening it raises the error that says so."""
    return str(path).startswith(_DESCRIPTORS) or (path.exists() and not path.is_file())


def _write_draft(draft: Path, target: Path, data: bytes) -> None:
    # A rename needs no permission on the file itself, and would replace one that its owner protected.
    if os.path.lexists(target):
        os.close(os.open(target, os.O_WRONLY))
    with contextlib.suppress(FileExistsError):  # a file in the folder's place gets a clearer error below
        target.parent.mkdir(parents=True, exist_ok=True)
    with draft.open("xb") as file:
        with contextlib.suppress(OSError):  # the target is new, or the file system has no permissions
            shutil.copymode(target, draft)
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _discard(draft: Path) -> None:
    with contextlib.suppress(OSError):
        draft.unlink()


@contextlib.contextmanager
def _errors_naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
