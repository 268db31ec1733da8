"""How much host memory this process may take, counting the limits of its container."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# The files of cgroup v2 and v1: the limit, the use, and the prefix of the counters that include children.
_CGROUP_FILES = {
    "cgroup2": ("memory.max", "memory.current", ""),
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


class Budget(NamedTuple):
    name: str
    total: int
    available: int

    def holds(self, share: int, processes: int = 1) -> bool:
        """Whether each process can take `share` bytes, whether or not the others have taken theirs yet."""
        return share <= self.available and share * processes <= self.total


def pinned_size(size: int) -> int:
    """What torch takes to pin `size` bytes: the next power of two, unless its allocator is told otherwise."""
    settings = os.environ.get("PYTORCH_ALLOC_CONF", "") + os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
    return size if "pinned_max_" in settings else 1 << (size - 1).bit_length()


def size_text(size: float) -> str:
    for unit in "B", "KiB", "MiB":
        if size < 1024:
            return f"{size:.{0 if unit == 'B' else 1}f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"


def host_budgets(proc: Path = Path("/proc")) -> list[Budget]:
    """The machine's memory and each cgroup limit above this process. Cached files count as available."""
    budgets = []
    if "MemAvailable:" in (machine := _counters(proc / "meminfo")):
        budgets.append(Budget("host memory", machine["MemTotal:"] << 10, machine["MemAvailable:"] << 10))
    for kind, group in _cgroups(proc):
        limit_file, use_file, prefix = _CGROUP_FILES[kind]
        limit, use = _text(group / limit_file).strip(), _text(group / use_file).strip()
        if limit.isdigit() and use.isdigit() and int(limit) < 1 << 60:  # v1 writes "no limit" as a number
            stat = _counters(group / "memory.stat")
            cached = stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)
            available = min(int(limit), max(0, int(limit) - int(use) + cached))
            budgets.append(Budget(f"the container's limit ({group / limit_file})", int(limit), available))
    return budgets


def _cgroups(proc: Path) -> Iterator[tuple[str, Path]]:
    own = {}
    for line in _text(proc / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in _text(proc / "self/mountinfo").splitlines():
        fields = line.split()
        root, mount, kind = fields[3], Path(fields[4]), fields[fields.index("-") + 1]
        if kind in own and (kind == "cgroup2" or "memory" in fields[-1].split(",")):
            inside = own[kind].relative_to(root) if own[kind].is_relative_to(root) else Path()
            yield from ((kind, mount / group) for group in (inside, *inside.parents))


def _counters(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _text(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
