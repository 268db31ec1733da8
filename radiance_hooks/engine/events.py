"""Structured events, to stderr and to `RADIANCE_LOG`. The host's logging and structlog settings stay as they are."""

import contextlib
import os
import sys
from typing import Any

import structlog

from radiance_hooks.engine import records, switches
from radiance_hooks.engine.schema import LogSettings


class EventLog:
    def __init__(self, settings: LogSettings) -> None:
        self.settings = settings
        self.identity: dict[str, Any] = {}  # the worker's rank, once it is known
        self._unwritable: str | None = None
        if not os.environ.get(switches.RUN_ID):  # children inherit it
            os.environ[switches.RUN_ID] = "r" + os.urandom(6).hex()
        self._logger = structlog.BoundLogger(
            structlog.ReturnLogger(),
            [structlog.processors.add_log_level, structlog.processors.TimeStamper("iso"), self._write],
            {},
        )

    def emit(self, level: str, event: str, **fields: Any) -> None:
        self.record(level, event, fields)

    def record(self, level: str, event: str, fields: dict[str, Any]) -> None:
        """A hook's author names some of `fields`. One that is named like a record's own gives way."""
        getattr(self._logger.bind(**{k: v for k, v in fields.items() if v is not None}), level)(event)

    def _write(self, logger: Any, level: str, fields: Any) -> str:
        origin = {
            "pid": os.getpid(),
            "run_id": os.environ.get(switches.RUN_ID, ""),
            "host": os.uname().nodename,
        }
        record = {"event": fields["event"], **fields, **self.identity, **origin}
        if switches.LEVELS.index(level) >= switches.LEVELS.index(self.settings.level):
            render = records.to_json if self.settings.format == "json" else records.to_console
            with contextlib.suppress(OSError, ValueError, AttributeError):  # stderr may be closed or gone
                sys.stderr.write(render(record) + "\n")
                sys.stderr.flush()
        if self.settings.file not in (None, self._unwritable):
            self._append(str(self.settings.file), records.to_json(record) + "\n")
        return ""

    def _append(self, path: str, line: str) -> None:
        """One write in append mode, so that processes never interleave and the file may be rotated."""
        try:
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o666)
            try:
                os.write(file, line.encode())
            finally:
                os.close(file)
        except OSError as error:
            self._unwritable = path
            reason = f"cannot write RADIANCE_LOG: {error.strerror}. Events go to stderr only."
            self.emit("warning", "log.unwritable", path=path, reason=reason)
