"""An event as a line of text, and back. Whatever a value holds, a record is one line."""

import json
import re
from pathlib import Path
from typing import Any

Record = dict[str, Any]

_TAG = "[radiance]"
_LEADING = ("timestamp", "level", "event")
_BARE = re.compile(r"[A-Za-z_/][\w./:@+-]*", re.ASCII)
_CONSOLE = re.compile(rf"{re.escape(_TAG)} (\S+) (\S+) (\S+)")
_KEY = re.compile(r" (\w+)=")
_DECODER = json.JSONDecoder()


def to_json(record: Record) -> str:
    return json.dumps(record, default=str)


def to_console(record: Record) -> str:
    """The host comes last and is always quoted, so a line that is cut anywhere does not parse."""
    fields = [f"{key}={_quoted(value)}" for key, value in record.items() if key not in (*_LEADING, "host")]
    fields.append(f"host={json.dumps(record['host'])}")
    return " ".join((_TAG, record["timestamp"], record["level"].upper(), record["event"], *fields))


def parse(line: str) -> Record | None:
    """The record in a line of either format, behind any prefix. None for a foreign or torn line."""
    console, brace = _CONSOLE.search(line), line.find('{"')
    try:
        if console and (brace < 0 or console.start() < brace):
            record = _from_console(line, console)
        else:
            record = _DECODER.raw_decode(line, brace)[0] if brace >= 0 else {}
    except (ValueError, RecursionError):
        return None
    required = {"event": str, "run_id": str, "host": str, "pid": int, "timestamp": str}
    return record if all(isinstance(record.get(key), kind) for key, kind in required.items()) else None


def select(log: Path, event: str | None, fields: Record) -> list[Record]:
    """The records of a log that have the given event and fields. A log not yet written has none."""
    lines = log.read_text(errors="replace").splitlines() if log.exists() else []
    wanted = fields | ({"event": event} if event else {})
    return [r for r in filter(None, map(parse, lines)) if all(r.get(k) == v for k, v in wanted.items())]


def _quoted(value: Any) -> str:
    if isinstance(value, str) and _BARE.fullmatch(value) and value not in ("true", "false", "null"):
        return value
    text = json.dumps(value, default=str, ensure_ascii=False)
    return text if text.isprintable() else json.dumps(value, default=str)


def _from_console(line: str, head: re.Match[str]) -> Record:
    record: Record = {"timestamp": head[1], "level": head[2].lower(), "event": head[3]}
    at = head.end()
    while key := _KEY.match(line, at):
        bare = _BARE.match(line, key.end())
        if bare and bare[0] not in ("true", "false", "null"):
            record[key[1]], at = bare[0], bare.end()
        else:
            record[key[1]], at = _DECODER.raw_decode(line, key.end())
    return record
