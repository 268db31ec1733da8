"""Reads binding/names.toml, which describes its own format."""

import functools
import tomllib
from dataclasses import dataclass
from pathlib import Path

FILE = Path(__file__).absolute().parents[2] / "binding" / "names.toml"

Place = tuple[str, str]  # a module and its attribute


@dataclass(frozen=True)
class Group:
    names: dict[str, list[Place]]
    reviewed: list[str]
    hooks: list[str] | None
    part: str


@functools.cache
def groups() -> dict[str, Group]:
    return {
        key: Group(
            {name: _places(name, where) for name, where in table.get("names", {}).items()},
            table.get("reviewed", []),
            table.get("hooks"),
            table.get("part", ""),
        )
        for key, table in tomllib.loads(FILE.read_text()).items()
    }


@functools.cache
def places() -> dict[str, list[Place]]:
    return {name: where for group in groups().values() for name, where in group.names.items()}


def reviewed() -> list[str]:
    return [reference for group in groups().values() for reference in group.reviewed]


def _places(name: str, where: str | list[str]) -> list[Place]:
    parts = (place.partition(":") for place in ([where] if isinstance(where, str) else where))
    return [(module, attribute or name) for module, _, attribute in parts]
