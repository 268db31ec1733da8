"""An event as a line of text, and back. Whatever a value holds, it cannot end the line."""

import io
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from radiance_hooks import text
from radiance_hooks.engine import folded

Record = dict[str, Any]

_TAG = "[radiance]"
_LEADING = ("timestamp", "level", "event")
_BARE = re.compile(r"[A-Za-z_/][\w./:@+-]*", re.ASCII)
_START = re.compile(rf'{re.escape(_TAG)} (\S+) (\S+) (\S+)|\{{\s*"|{folded.LINE}')
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_EVENT = re.compile(r"event\W{1,8}hooks?\.(applied|fired|skipped|failed|summary|inactive)")
_REQUIRED = {"event": str, "run_id": str, "host": str, "pid": int, "timestamp": str}
_DEEPEST = 16
_LONGEST_LINE = 1 << 20
_MOST_ATTEMPTS = 10_000  # more records than fit into the longest line
_KEY = re.compile(r" (\w+)=")
_DECODER = json.JSONDecoder()


def plain(value: Any, inside: tuple[int, ...] = ()) -> Any:
    """`value` as strict JSON can hold it. Whatever it cannot hold becomes text, so this never raises."""
    try:
        if value is None or isinstance(value, str | bool):
            return value
        if isinstance(value, int):
            return value if value.bit_length() < 10_000 else hex(value)  # Python refuses to print more digits
        if isinstance(value, float) and math.isfinite(value):
            return value
        if isinstance(value, dict | list | tuple):
            if id(value) in inside or len(inside) > _DEEPEST:
                return "..."
            inside = (*inside, id(value))
            if isinstance(value, dict):
                return {as_text(key): plain(item, inside) for key, item in list(value.items())}
            return [plain(item, inside) for item in value]
    except Exception:
        pass
    return as_text(value)


def as_text(value: object) -> str:
    try:
        return str(value)
    except Exception:
        return f"<{type(value).__name__}>"


def as_field_name(name: str) -> str:
    return re.sub(r"\W", "_", name) or "_"


def to_json(record: Record) -> str:
    return json.dumps(plain(record))


def to_console(record: Record) -> str:
    """The host comes last and is always quoted, so a line that is cut anywhere does not parse."""
    fields = [f"{key}={_quoted(value)}" for key, value in record.items() if key not in (*_LEADING, "host")]
    fields.append(f"host={json.dumps(record['host'])}")
    return " ".join((_TAG, record["timestamp"], record["level"].upper(), record["event"], *fields))


def to_short_lines(record: Record) -> str:
    lines, rest = folded.fold(json.loads(to_json(record)))  # YAML refuses subclasses of the plain types
    return "\n".join([*lines, to_console(rest)])


def parse(line: str) -> Record | None:
    """The record in a line of either format, behind any prefix. None for a foreign or torn line."""
    return next(parse_all(line, folded.Unfolder()), None)


def parse_all(line: str, verdicts: folded.Unfolder, depth: int = 0) -> Iterator[Record]:
    """Every whole record in a line: also behind a torn one, and inside the JSON of a log collector."""
    if "run_id" not in line and "[radiance " not in line:
        return
    line, at = _COLOUR.sub("", line), 0
    for _ in range(_MOST_ATTEMPTS):
        if (start := _START.search(line, at)) is None:
            return
        if start["pid"]:
            verdicts.add(int(start["pid"]), start["text"])
            return
        found: Any
        try:
            found, at = _from_console(line, start) if start[1] else _DECODER.raw_decode(line, start.start())
        except (ValueError, RecursionError):
            found = None
        if _is_record(found):
            yield verdicts.whole(found)
        elif found is None or start[1]:
            at = start.start() + 1
        else:
            yield from _enclosed(found, verdicts, depth)


def looks_like_an_event(line: str) -> bool:
    return _TAG in line or _EVENT.search(line) is not None


def lines_of(stream: Any) -> Iterator[str]:
    """The lines of a buffered binary stream. One that is longer than 1 MiB comes in pieces."""
    # A server's output may begin with any bytes, even those of a byte-order mark. Real UTF-16 holds NUL bytes.
    if b"\0" in stream.peek(64)[:64]:
        file = text.reader(stream, "replace")
    else:
        file = io.TextIOWrapper(stream, "utf-8", "replace")
    while line := file.readline(_LONGEST_LINE):
        yield line


def select(log: Path, event: str | None, fields: Record) -> list[Record]:
    """The records of a log that have the given event and fields. A log not yet written has none."""
    if not log.exists():
        return []
    wanted = fields | ({"event": event} if event else {})
    with log.open("rb") as stream:
        verdicts = folded.Unfolder()
        found = (record for line in lines_of(stream) for record in parse_all(line, verdicts))
        return [record for record in found if all(record.get(k) == v for k, v in wanted.items())]


def _is_record(value: Any) -> bool:
    return isinstance(value, dict) and all(
        isinstance(value.get(key), kind) for key, kind in _REQUIRED.items()
    )


def _enclosed(value: Any, verdicts: folded.Unfolder, depth: int) -> Iterator[Record]:
    """Docker, journald and log shippers put our line, or our record, into a field of their own JSON."""
    if _is_record(value):
        yield value
    elif isinstance(value, str):
        yield from parse_all(value, verdicts, depth + 1)
    elif isinstance(value, dict | list) and depth < _DEEPEST:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _enclosed(item, verdicts, depth + 1)


def _quoted(value: Any) -> str:
    if isinstance(value, str) and _BARE.fullmatch(value) and value not in ("true", "false", "null"):
        return value
    readable = json.dumps(plain(value), ensure_ascii=False)
    return readable if readable.isprintable() else json.dumps(plain(value))


def _from_console(line: str, head: re.Match[str]) -> tuple[Record, int]:
    record: Record = {"timestamp": head[1], "level": head[2].lower(), "event": head[3]}
    at = head.end()
    while key := _KEY.match(line, at):
        bare = _BARE.match(line, key.end())
        if bare and bare[0] not in ("true", "false", "null"):
            record[key[1]], at = bare[0], bare.end()
        else:
            record[key[1]], at = _DECODER.raw_decode(line, key.end())
    return record, at
