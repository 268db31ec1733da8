"""Checks what a hook's own code imports, in its modules and in the helpers that they import."""

import ast
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from radiance_hooks.engine import config, references
from radiance_hooks.engine.drift.finding import Finding
from radiance_hooks.engine.drift.source import Function, Source, Unreadable, is_for_type_checkers
from radiance_hooks.engine.schema import Hook

_CATCHES = re.compile(r"\b(ImportError|ModuleNotFoundError|Exception|BaseException)\b")


@dataclass(frozen=True)
class _Import:
    file: str
    line: int
    module: str
    name: str | None
    conditional: bool  # an `if` may keep it from running


def check(hook: Hook, code: Iterable[str], source: Source, user_file: str | None) -> Iterator[Finding]:
    """`code` is each `module:name` that the hook runs on this release."""
    reach = _Reach(source, user_file, into_functions=hook.defined_in != str(config.BUNDLED))
    for reference in code:
        reach.add(reference)
    has_libraries = references.find_spec("vllm") is not None  # --vllm needs none of them installed
    for found in dict.fromkeys(reach.imports()):
        package = found.module.partition(".")[0]
        if package == "vllm" or reach.is_own(found.module):
            problem, is_certain = _stale(source, found), not found.conditional
        else:
            absent = package not in sys.stdlib_module_names and references.find_spec(package) is None
            problem = (
                f"there is no module {package}" if absent and reach.into_functions and has_libraries else None
            )
            # A `when` may exist to rule out just those installations that lack it.
            is_certain = not (found.conditional or hook.when or any(patch.when for patch in hook.patch))
        if problem:
            yield Finding(
                "error" if is_certain else "warning", hook.name, f"{found.file}, line {found.line}", problem
            )


def _stale(source: Source, found: _Import) -> str | None:
    try:
        if source.find(found.module) is None:
            problem = f"it imports {found.module}, which does not exist"
        elif found.name is None or source.provides(found.module, found.name):
            return None
        else:
            problem = f"it imports {found.name} from {found.module}, which has no such name"
        suggestion = source.suggest(f"{found.module}:{found.name}" if found.name else found.module)
    except (Unreadable, SyntaxError):
        return None
    return problem + (f". Did it move to {suggestion}?" if suggestion else "")


class _Reach:
    """The code that a hook may run: all at the top of its modules, and the definitions that this code names.

    The bundled hooks choose by release inside their functions, so for them only the top is looked at.
    """

    def __init__(self, source: Source, user_file: str | None, into_functions: bool) -> None:
        self.into_functions = into_functions
        self._source, self._folder = source, Path(user_file).parent if user_file else None
        self._packages: set[str] = set()
        self._modules: list[str] = []
        self._names: set[str] = set()

    def add(self, reference: str) -> None:
        module, _, path = reference.partition(":")
        if module.partition(".")[0] not in ("vllm", "torch", *sys.stdlib_module_names):
            self._packages.add(module.partition(".")[0])
            self._names.add(path.partition(".")[0])
            self._enter(module)

    def is_own(self, module: str) -> bool:
        package = module.partition(".")[0]
        if package in self._packages:
            return True
        beside = self._folder and (self._folder / package)
        return bool(beside and package != "vllm" and (beside.with_suffix(".py").is_file() or beside.is_dir()))

    def imports(self) -> list[_Import]:
        while True:
            known = len(self._modules), len(self._names)
            found = [item for module in list(self._modules) for item in self._in_module(module)]
            for item in found:
                if self.is_own(item.module):
                    self._enter(f"{item.module}.{item.name}" if item.name else item.module)
            if known == (len(self._modules), len(self._names)):
                return found

    def _enter(self, module: str) -> None:
        parts = module.split(".")
        parents = (".".join(parts[: end + 1]) for end in range(len(parts)))
        self._modules += [name for name in parents if name not in self._modules]

    def _in_module(self, module: str) -> Iterator[_Import]:
        try:
            definition, spec = self._source.find(module), references.find_spec(module)
        except (Unreadable, SyntaxError):
            return
        if (
            definition is None
            or spec is None
            or (self.into_functions and module.startswith("radiance_hooks"))
        ):
            return
        for node, conditional in self._statements(definition.node, conditional=False, at_top=True):
            place = str(spec.origin), node.lineno
            if isinstance(node, ast.Import):
                yield from (_Import(*place, alias.name, None, conditional) for alias in node.names)
            elif origin := self._source.origin_of(module, node):
                for alias in node.names:
                    self._names.add(alias.name)
                    yield _Import(*place, origin, None if alias.name == "*" else alias.name, conditional)

    def _statements(
        self, scope: ast.AST, conditional: bool, at_top: bool
    ) -> Iterator[tuple[ast.Import | ast.ImportFrom, bool]]:
        for node in _unguarded(scope):
            if isinstance(node, ast.Import | ast.ImportFrom):
                yield node, conditional
            elif isinstance(node, Function | ast.ClassDef):
                if self.into_functions and (not at_top or node.name in self._names):
                    yield from self._statements(node, conditional, at_top=False)
            else:
                if self.into_functions and isinstance(node, ast.Name | ast.Attribute):
                    self._names.add(node.id if isinstance(node, ast.Name) else node.attr)
                branches = isinstance(node, ast.If | ast.Match | ast.ExceptHandler)
                yield from self._statements(node, conditional or branches, at_top)


def _unguarded(node: ast.AST) -> Iterable[ast.AST]:
    """A node's children, without those that never run or whose failure to import is provided for."""
    if isinstance(node, ast.If) and is_for_type_checkers(node):
        return node.orelse
    if isinstance(node, ast.Try) and any(
        not h.type or _CATCHES.search(ast.unparse(h.type)) for h in node.handlers
    ):
        return node.finalbody
    if isinstance(node, ast.With) and any(_CATCHES.search(ast.unparse(item)) for item in node.items):
        return ()
    return ast.iter_child_nodes(node)
