"""The import hook. It is installed in every interpreter, so it imports nothing until a target is imported."""

import _thread
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

CONFIG_VARIABLE = "RADIANCE_HOOKS_CONFIG"


class Finder:
    """Leaves finding to the other finders, and has the engine called when a watched module has run."""

    def __init__(self) -> None:
        self.targets = {"vllm"}
        self._config: str | None = None
        self._searching: set[tuple[int, str]] = set()

    def watch(self, modules: "Iterable[str]") -> None:
        for module in modules:
            self.targets.update((module, module.partition(".")[0]))

    def read_environment(self) -> None:
        """Anchor our path variables, and watch what the user's file targets: that may be any module."""
        for variable in (CONFIG_VARIABLE, "RADIANCE_LOG"):
            if path := os.environ.get(variable):
                os.environ[variable] = os.path.abspath(os.path.expanduser(path))
        config = os.environ.get(CONFIG_VARIABLE)
        changed, self._config = config != self._config, config
        if config and changed:
            from radiance_hooks.engine import toml_file

            if (folder := os.path.dirname(config)) not in sys.path:
                sys.path.append(folder)
            self.watch(toml_file.target_modules(config))

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        # Python holds its global import lock here, so importing anything could deadlock. The loader does
        # the work, which includes reading a config that was named after start-up.
        if name not in self.targets and os.environ.get(CONFIG_VARIABLE) == self._config:
            return None
        search = (_thread.get_ident(), name)
        if search in self._searching:  # another finder is asking everyone, as we are
            return None
        self._searching.add(search)
        try:
            for other in list(sys.meta_path):
                find = getattr(other, "find_spec", None)
                spec: ModuleSpec | None = find(name, path, target) if find and other is not self else None
                if spec is not None:
                    loader: Any = spec.loader
                    if hasattr(loader, "exec_module") and type(loader) is not _Loader:
                        spec.loader = _Loader(self, name, loader)  # type: ignore[assignment]
                    return spec
            return None
        finally:
            self._searching.discard(search)


class _Loader:
    """Stands in for the real loader until the module runs."""

    def __init__(self, finder: Finder, name: str, loader: "Any") -> None:
        self._finder, self._name, self._loader = finder, name, loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), name)

    @property  # type: ignore[misc]
    def __class__(self) -> "Any":
        return self._loader.__class__

    def exec_module(self, module: "ModuleType") -> None:
        if getattr(module, "__loader__", None) is self:
            module.__loader__ = self._loader
        spec: Any = module.__spec__
        if getattr(spec, "loader", None) is self:
            spec.loader = self._loader
        self._finder.read_environment()
        # Switched off, it must not even need our dependencies.
        off = os.environ.get("RADIANCE_HOOKS", "").strip().lower() in ("0", "false", "off", "no")
        if off or self._name not in self._finder.targets or self._finder is not installed():
            self._loader.exec_module(module)
            return
        from radiance_hooks.engine import runtime

        engine = runtime.start(importing=self._name)
        self._loader.exec_module(module)
        if engine is not None:
            engine.module_ran(self._name)


def installed() -> Finder | None:
    return next((finder for finder in sys.meta_path if type(finder) is Finder), None)


def install() -> Finder:
    finder = installed()
    if finder is None:
        finder = Finder()
        sys.meta_path.insert(0, finder)
    finder.read_environment()
    return finder


def uninstall() -> None:
    # A new list: another thread may be walking the old one.
    sys.meta_path = [finder for finder in sys.meta_path if type(finder) is not Finder]
