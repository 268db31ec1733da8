"""Keeps the import paths of release 0.1 working, for programs and config files that name them."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_now_at: dict[str, str] = {}


def redirect(package: str, modules: dict[str, str]) -> None:
    """Make each name in `modules` importable from `package`, as the module that it maps to."""
    _now_at.update({f"{package}.{name}": target for name, target in modules.items()})
    if _Finder not in sys.meta_path:
        # Python's own finder would load a moved package's submodules a second time, under their old names.
        place = sys.meta_path.index(PathFinder) if PathFinder in sys.meta_path else 0
        sys.meta_path.insert(place, _Finder)


class _Loader(SourceFileLoader):
    """It reads the moved file for tools that ask for source, and runs nothing a second time."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[self.name] = importlib.import_module(_now_at[self.name])


class _Finder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        found = importlib.util.find_spec(_now_at[name]) if name in _now_at else None
        if found is None or found.origin is None:
            return None
        return importlib.util.spec_from_file_location(name, found.origin, loader=_Loader(name, found.origin))
