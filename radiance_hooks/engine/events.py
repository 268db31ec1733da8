"""Structured events, to stderr and to `RADIANCE_LOG`. The host's logging and structlog settings stay as they are."""

import collections
import contextlib
import errno
import os
import stat
import sys
import time
from threading import get_ident
from typing import Any

import structlog

from radiance_hooks.engine import records, switches
from radiance_hooks.engine.console import Console
from radiance_hooks.engine.schema import LogSettings

writers: set[int] = set()  # the threads that are writing an event. For them, every patch steps aside.
_BACKLOG = 1000


class EventLog:
    def __init__(self, settings: LogSettings) -> None:
        self.settings = settings
        self.identity: dict[str, Any] = {}  # the worker's rank, once it is known
        self.console = Console()
        self._unwritable: str | None = None
        # Most events are written only once, so those that the file would not take wait for the next attempt.
        self._backlog: collections.deque[str] = collections.deque(maxlen=_BACKLOG)
        if not os.environ.get(switches.RUN_ID):  # children inherit it
            os.environ[switches.RUN_ID] = "r" + os.urandom(6).hex()
        self._run_id = os.environ[switches.RUN_ID]
        self._processors: list[Any] = [
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso"),
            self._write,
        ]

    def emit(self, level: str, event: str, /, **fields: Any) -> None:
        """Logs an event. Hooks choose names in `fields`, so those cannot override the record's own fields."""
        thread = get_ident()
        is_outermost = thread not in writers
        writers.add(thread)
        try:
            given = records.plain({key: value for key, value in fields.items() if value is not None})
            given = {records.as_field_name(k): v for k, v in given.items() if k not in ("rank", "dp_rank")}
            getattr(structlog.BoundLogger(structlog.ReturnLogger(), self._processors, given), level)(event)
        finally:
            if is_outermost:
                writers.discard(thread)

    def forked(self) -> None:
        """Resets a forked child: it is not a worker yet, and its parent writes the events that still wait."""
        self.identity.clear()
        self.console.follow(())
        self._backlog.clear()
        writers.clear()

    def _write(self, logger: Any, level: str, fields: Any) -> str:
        self._run_id = os.environ.get(switches.RUN_ID) or self._run_id
        origin = {"pid": os.getpid(), "run_id": self._run_id, "host": os.uname().nodename}
        record = {"event": fields["event"], **fields, **self.identity, **origin}
        if self._goes_to_stderr(record):
            with contextlib.suppress(Exception):  # stderr may be closed, or anything that the host put there
                sys.stderr.write(self._for_stderr(record) + "\n")
                sys.stderr.flush()
        if self.settings.file is not None:
            self._backlog.append(records.to_json(record) + "\n")
            self._flush(self.settings.file)
        return ""

    def _for_stderr(self, record: records.Record) -> str:
        if self.settings.format == "json":
            return records.to_json(record)
        is_folded = record["event"] == "hooks.ready" and self.settings.level != "debug"
        return records.to_short_lines(record) if is_folded else records.to_console(record)

    def _goes_to_stderr(self, record: records.Record) -> bool:
        if switches.LEVELS.index(record["level"]) < switches.LEVELS.index(self.settings.level):
            return False
        return self.settings.format == "json" or self.settings.level == "debug" or self.console.shows(record)

    def _flush(self, path: str) -> None:
        while True:
            try:
                line = self._backlog.popleft()
            except IndexError:
                self._unwritable = None
                return
            try:
                _append(path, line.encode())
            except OSError as error:
                self._backlog.appendleft(line)
                if self._unwritable != path:
                    self._unwritable = path
                    reason = (
                        f"cannot write RADIANCE_LOG: {error.strerror}. It is tried again with each event."
                    )
                    self.emit("warning", "log.unwritable", path=path, reason=reason)
                return


def _append(path: str, line: bytes) -> None:
    """One write in append mode, so that processes never interleave and the file may be rotated."""
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o666)
    try:
        data = b"\n" + line if _ends_torn(file, path) else line
        if os.write(file, data) < len(data):
            raise OSError(errno.ENOSPC, "only a part of an event was written")
    finally:
        os.close(file)


def _ends_torn(file: int, path: str) -> bool:
    """Whether the file ends in the middle of a line, as a full disk leaves it."""
    status = os.fstat(file)
    if not stat.S_ISREG(status.st_mode) or not status.st_size:
        return False
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as reader:
        if os.pread(reader.fileno(), 1, status.st_size - 1) not in (b"", b"\n"):
            time.sleep(0.01)  # another process may be in the middle of its write
            return os.fstat(file).st_size == status.st_size
    return False
