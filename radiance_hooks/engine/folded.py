"""The verdict on the console. Its fields stand as short lines of YAML ahead of its own line."""

from typing import Any

LINE = r"\[radiance (?P<pid>\d{1,10})\] ?(?P<text>.*)"

_WIDTH = 58  # YAML breaks at the first space beyond this, which leaves room for a long word and the prefix
_ON_ITS_OWN_LINE = ("event", "level", "timestamp", "pid", "run_id", "host", "rank", "dp_rank")
_FIRST = "verdict: "
_MOST_LINES, _MOST_PROCESSES = 10_000, 256


def fold(record: dict[str, Any]) -> tuple[list[str], dict[str, Any]]:
    """The lines, and the fields that are left for the record's own."""
    import yaml

    alike: dict[str, list[str]] = {}  # hooks with one reason share a key
    for hook, reason in record["inactive"].items():
        alike.setdefault(reason, []).append(hook)
    record, lines = record | {"inactive": {", ".join(hooks): why for why, hooks in alike.items()}}, []
    for key in (key for key in record if key not in _ON_ITS_OWN_LINE):
        is_inline = None if isinstance(record[key], list) else False
        text = yaml.safe_dump({key: record[key]}, default_flow_style=is_inline, sort_keys=False, width=_WIDTH)
        lines += [f"[radiance {record['pid']}] {line}" for line in text.splitlines()]
    return lines, {key: value for key, value in record.items() if key in _ON_ITS_OWN_LINE}


class Unfolder:
    """Other processes may write between the lines of a verdict, so it keeps them by process."""

    def __init__(self) -> None:
        self._lines: dict[int, list[str]] = {}

    def add(self, pid: int, text: str) -> None:
        if text.startswith(_FIRST) and (pid in self._lines or len(self._lines) < _MOST_PROCESSES):
            self._lines[pid] = [text]
        elif 0 < len(self._lines.get(pid, ())) < _MOST_LINES:
            self._lines[pid].append(text)

    def whole(self, record: dict[str, Any]) -> dict[str, Any]:
        """A verdict whose lines are damaged stays without its fields."""
        if record["event"] != "hooks.ready" or not (lines := self._lines.pop(record["pid"], None)):
            return record
        import yaml

        try:
            fields = yaml.safe_load("\n".join(lines))
            reasons = {hook: why for hooks, why in fields["inactive"].items() for hook in hooks.split(", ")}
        except (yaml.YAMLError, ValueError, RecursionError, KeyError, AttributeError):
            return record
        return fields | {"inactive": reasons} | record
