"""The import hook. It is installed in every interpreter, so it imports nothing until a target is imported."""

import _thread
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    # Starts the engine, given the module that is being imported. Returns it, unless it is switched off.
    Start = Callable[[str | None], Any]

CONFIG_VARIABLE = "RADIANCE_HOOKS_CONFIG"
RUN_ID = "RADIANCE_RUN_ID"

# What the engine may import, beside the standard library. It cannot start while one of these is half imported.
LIBRARIES = frozenset(
    "packaging wrapt structlog rich pygments markdown_it mdurl attr colorama better_exceptions greenlet "  # noqa: SIM905
    "twisted zope typing_extensions".split()
)

_machinery: "Any" = sys.modules["_frozen_importlib"]  # importlib._bootstrap, without importing importlib
_installed: "Finder | None" = None


class Finder:
    """Leaves finding to the other finders, and has the engine called when a watched module has run."""

    def __init__(self, start: "Start") -> None:
        self.targets = {"vllm"}
        self.start = start
        self._config: str | None = None
        self._remembered: dict[str, str] = {}
        self._searching: set[tuple[int, str]] = set()
        self._ask_the_finders = _machinery._find_spec

    def watch(self, modules: "Iterable[str]") -> None:
        for module in modules:
            self.targets.update((module, module.partition(".")[0]))

    def environment(self) -> "Mapping[str, str]":
        """`os.environ`. If the program has cleared it, as tests do for a while, what it held before."""
        if self._remembered.get(CONFIG_VARIABLE):
            is_cleared = CONFIG_VARIABLE not in os.environ
        else:
            is_cleared = not any(name.startswith("RADIANCE_") and name != RUN_ID for name in os.environ)
        return {**self._remembered, **os.environ} if is_cleared else os.environ

    def forget_environment(self) -> None:
        self._remembered = {}

    def read_environment(self) -> bool:
        """Anchor our path variables, and watch what the user's file targets: that may be any module.

        Returns whether the engine should start now, because waiting for one of these targets would not work.
        """
        for variable in (CONFIG_VARIABLE, "RADIANCE_LOG"):
            if path := os.environ.get(variable):
                os.environ[variable] = os.path.abspath(os.path.expanduser(path))
        if any(name.startswith("RADIANCE_") and name != RUN_ID for name in os.environ):
            self._remembered = dict(self.environment())
        if not self._has_new_config():
            return False
        config = self._config = os.environ[CONFIG_VARIABLE]
        from radiance_hooks.engine import toml_file

        if (folder := os.path.dirname(config)) not in sys.path:
            sys.path.append(folder)
        modules = toml_file.target_modules(config) - {"__main__"}
        self.watch(modules)
        packages = {module.partition(".")[0] for module in modules}
        return bool(packages & (LIBRARIES | sys.stdlib_module_names) or modules & set(sys.modules))

    def is_off(self) -> bool:
        """Whether the hooks are off. It imports nothing, so that it works without our dependencies."""
        off = self.environment().get("RADIANCE_HOOKS", "").strip().lower() in ("0", "false", "off", "no")
        return off or self is not _installed

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        # Python holds its global import lock here, so importing anything could deadlock. The loader does
        # the work, which includes reading a config that was named after start-up.
        if name not in self.targets and not self._has_new_config():
            return None
        search = (_thread.get_ident(), name)
        if search in self._searching:  # we are asking everyone, or another finder is
            return None
        self._searching.add(search)
        try:
            spec: ModuleSpec | None = self._ask_the_finders(name, path, target)
        finally:
            self._searching.discard(search)
        if spec is not None and spec.loader is not None and not issubclass(type(spec.loader), _OldLoader):
            kind = _Loader if hasattr(spec.loader, "exec_module") else _OldLoader
            spec.loader = kind(self, name, spec.loader)  # type: ignore[assignment]
        return spec

    def find_first(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "Any":
        """Takes the place of Python's walk over `sys.meta_path`, where a later finder may have got ahead of us.

        Moving back to the head of that list would not do: whoever put a finder there may remove it by position.
        """
        overtaken = self is _installed and not (sys.meta_path and sys.meta_path[0] is self)
        return (overtaken and self.find_spec(name, path, target)) or self._ask_the_finders(name, path, target)

    def _has_new_config(self) -> bool:
        return (os.environ.get(CONFIG_VARIABLE) or self._config) != self._config


class _OldLoader:
    """Stands in for the real loader until the module runs. This one is for loaders that lack `exec_module`."""

    def __init__(self, finder: Finder, name: str, loader: "Any") -> None:
        self._finder, self._name, self._loader = finder, name, loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), name)

    @property  # type: ignore[misc]
    def __class__(self) -> "Any":
        return self._loader.__class__

    def load_module(self, *name: str) -> "Any":
        self._run(lambda: self._loader.load_module(*name))
        return sys.modules[self._name]

    def _run(self, run_module: "Callable[[], object]") -> None:
        finder, name = self._finder, self._name
        urgent = finder.read_environment()
        if finder.is_off() or not (urgent or name in finder.targets):
            run_module()
            return
        # vLLM imports targets that only the engine knows of. Any other module may be one that the engine needs.
        if name == "vllm":
            finder.start(name)
        run_module()
        if not finder.is_off() and (engine := finder.start(name)) is not None:
            engine.module_ran(name)


class _Loader(_OldLoader):
    def exec_module(self, module: "ModuleType") -> None:
        if getattr(module, "__loader__", None) is self:
            module.__loader__ = self._loader
        spec: Any = module.__spec__
        if getattr(spec, "loader", None) is self:
            spec.loader = self._loader
        self._run(lambda: self._loader.exec_module(module))


def installed() -> Finder | None:
    return _installed


def environment() -> "Mapping[str, str]":
    """The variables that the engine goes by."""
    return _installed.environment() if _installed else os.environ


def install(start: "Start") -> Finder:
    global _installed
    if _installed is None:
        _installed = Finder(start)
        _machinery._find_spec = _installed.find_first
        sys.meta_path.insert(0, _installed)
    return _installed


def uninstall() -> None:
    global _installed
    if _installed is not None and _machinery._find_spec == _installed.find_first:
        _machinery._find_spec = _installed._ask_the_finders
    _installed = None
    # A new list: another thread may be walking the old one.
    sys.meta_path = [finder for finder in sys.meta_path if type(finder) is not Finder]
