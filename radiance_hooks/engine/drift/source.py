"""Finds definitions by reading source: it follows imports and base classes, and runs nothing."""

import ast
import contextlib
import difflib
import functools
import gc
import importlib.util
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from radiance_hooks.engine import references
from radiance_hooks.engine.drift.release import Release

Function = ast.FunctionDef | ast.AsyncFunctionDef
_DECORATED = ("staticmethod", "classmethod", "property")
_DEPTH = 20  # imports may go round in a circle


class Unreadable(Exception):
    """The answer is in compiled code, or is made at run time."""


@dataclass(frozen=True)
class Definition:
    module: str
    node: ast.AST
    in_class: bool = False

    @property
    def kind(self) -> str:
        if isinstance(self.node, Function):
            names = [ast.unparse(decorator) for decorator in self.node.decorator_list]
            special = [name for name in names if name in _DECORATED]
            return special[0] if special else "method" if self.in_class else "function"
        return "class" if isinstance(self.node, ast.ClassDef) else "value"

    def is_of_kind(self, kind: str) -> bool:
        """A cached property is written like a method, and read like a property."""
        decorators = getattr(self.node, "decorator_list", ())
        is_cached = any(ast.unparse(decorator).endswith("cached_property") for decorator in decorators)
        return kind == self.kind or (kind == "property" and is_cached)

    @property
    def is_constant(self) -> bool:
        value = getattr(self.node, "value", None)
        return isinstance(value, ast.Constant) and value.value is not None  # None may stand in for a function

    @property
    def parameters(self) -> dict[str, bool] | None:
        """Each parameter, and whether a caller may leave it out. None unless this is a function."""
        if not isinstance(self.node, Function):
            return None
        given = self.node.args
        positional = [argument.arg for argument in (*given.posonlyargs, *given.args)]
        found = {name: at >= len(positional) - len(given.defaults) for at, name in enumerate(positional)}
        found |= {f"*{given.vararg.arg}": True} if given.vararg else {}
        found |= {
            a.arg: default is not None for a, default in zip(given.kwonlyargs, given.kw_defaults, strict=True)
        }
        return found | ({f"**{given.kwarg.arg}": True} if given.kwarg else {})


class Source:
    """vLLM's modules come from the release; all others from this environment."""

    def __init__(self, release: Release) -> None:
        self._release = release
        self._parse = functools.cache(self._read)
        self.suggest = functools.cache(self._suggest)  # it reads every file

    def find(self, reference: str, depth: int = 0) -> Definition | None:
        name, _, path = reference.partition(":")
        module = self._parse(name)
        found = Definition(name, module[0]) if module and depth < _DEPTH else None
        for part in filter(None, path.split(".")):
            found = found and self._member(found, part, depth + 1)
        return found

    def provides(self, module: str, name: str) -> bool:
        """Whether `from module import name` can succeed."""
        parsed = self._parse(module)
        bound = {found for found, _ in _bindings(parsed[0])} if parsed else set()
        if bound & {name, "__getattr__"} or name.startswith("__"):
            return True
        return self.find(f"{module}:{name}") is not None

    def origin_of(self, module: str, node: ast.ImportFrom) -> str | None:
        """The module that an import in `module` names. None if it climbs out of the package."""
        parsed = self._parse(module)
        package = module if parsed and parsed[1] else module.rpartition(".")[0]
        try:
            return importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        except ImportError:
            return None

    def ancestry(self, definition: Definition, depth: int = 0) -> set[str]:
        """The bare names of a class's bases, and of theirs as far as they can be read."""
        names: set[str] = set()
        for base in getattr(definition.node, "bases", ()) if depth < _DEPTH else ():
            dotted = ast.unparse(base.value if isinstance(base, ast.Subscript) else base)
            names.add(dotted.rpartition(".")[2])
            with contextlib.suppress(Unreadable):
                if found := self.find(f"{definition.module}:{dotted}"):
                    names |= self.ancestry(found, depth + 1)
        return names

    def lines(self, reference: str) -> list[str]:
        """A definition in vLLM as it is written. Empty if there is none."""
        found = self.find(reference)
        if found is None:
            return []
        stem = found.module.replace(".", "/")
        file = f"{stem}.py" if f"{stem}.py" in self._release.files else f"{stem}/__init__.py"
        node: Any = found.node
        first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
        return self._release.read(file).decode().splitlines(keepends=True)[first - 1 : node.end_lineno]

    def why_missing(self, reference: str) -> str:
        """Names the outermost thing that is gone, so that all hooks that miss it report the same cause."""
        module, _, path = reference.partition(":")
        if "." in path and self.find(owner := f"{module}:{path.partition('.')[0]}") is None:
            reference = owner
        problem = f"{reference} does not exist" if self.find(module) else f"there is no module {module}"
        suggestion = self.suggest(reference)
        return problem + (f". Did it move to {suggestion}?" if suggestion else "")

    def _suggest(self, reference: str) -> str | None:
        """Where a missing vLLM target seems to be now, or a near name in the same place."""
        module, _, path = reference.partition(":")
        parent, _, last = path.rpartition(".")
        names, moved = path.split("."), []
        if module.partition(".")[0] == "vllm":
            pattern = re.compile(
                rb"^(?:class|def|async def) %s\b|^%s\b *[=:]" % ((names[0].encode(),) * 2), re.M
            )
            for other, text in self._release.sources():
                if not path and other.endswith("." + module.rpartition(".")[2]):
                    moved.append(other)
                elif (
                    path
                    and names[0].encode() in text
                    and pattern.search(text)
                    and self._has(f"{other}:{path}")
                ):
                    moved.append(f"{other}:{path}")
        if moved:
            return difflib.get_close_matches(reference, moved, n=1, cutoff=0)[0]
        owner = self.find(f"{module}:{parent}") if path else None
        siblings = [name for name, _ in _bindings(owner.node)] if owner else []
        near = difflib.get_close_matches(last, siblings, n=1)
        return reference.removesuffix(last) + near[0] if near else None

    def _has(self, reference: str) -> bool:
        try:
            return self.find(reference) is not None
        except Unreadable:
            return False

    def _read(self, name: str) -> tuple[ast.Module, bool] | None:
        """A module's tree and whether it is a package, or None if there is no such module."""
        if name.partition(".")[0] == "vllm":
            stem = name.replace(".", "/")
            file = next((f for f in (f"{stem}.py", f"{stem}/__init__.py") if f in self._release.files), None)
            if file is None and any(other.startswith(f"{stem}.") for other in self._release.files):
                raise Unreadable(f"{name} is compiled")
            if file is None and not any(other.startswith(f"{stem}/") for other in self._release.files):
                return None
            text, is_package = self._release.read(file) if file else b"", file != f"{stem}.py"
        else:
            spec = references.find_spec(name)
            if spec is None:
                return None
            if spec.origin is not None and not spec.origin.endswith(".py"):
                raise Unreadable(f"{name} is compiled")
            text = Path(spec.origin).read_bytes() if spec.origin else b""
            is_package = spec.submodule_search_locations is not None
        collects = gc.isenabled()
        gc.disable()  # it would walk all earlier trees again and again, which takes longer than parsing
        try:
            return ast.parse(text, name), is_package
        finally:
            if collects:
                gc.enable()

    def _member(self, owner: Definition, name: str, depth: int) -> Definition | None:
        if not isinstance(owner.node, ast.Module | ast.ClassDef):
            raise Unreadable(f"{name} belongs to an object that is made at run time")
        bindings = list(_bindings(owner.node))
        if isinstance(owner.node, ast.Module) and "__getattr__" in dict(bindings):
            # The imports under TYPE_CHECKING show what the module's `__getattr__` provides.
            bindings = list(_bindings(owner.node, for_type_checkers=True))
        mangled = f"_{getattr(owner.node, 'name', '').lstrip('_')}"
        bound = [
            node
            for found, node in bindings
            if name in (found, mangled + found if found[:2] == "__" else found)
        ]
        if bound:  # a definition beats an import, and the last one beats its overloads
            defined = [n for n in bound if isinstance(n, Function | ast.ClassDef) and not _is_setter(n)]
            return self._follow(owner, name, (defined or bound)[-1], depth)
        if isinstance(owner.node, ast.ClassDef):
            for base in owner.node.bases:
                dotted = ast.unparse(base.value if isinstance(base, ast.Subscript) else base)
                if dotted not in ("object", "ABC", "Generic", "Protocol") and (
                    found := self.find(f"{owner.module}:{dotted}.{name}", depth)
                ):
                    return found
            return None
        for star, node in bindings:
            if star == "*" and (found := self._follow(owner, name, node, depth)):
                return found
        if (found := self.find(f"{owner.module}.{name}", depth)) is None and "__getattr__" in dict(bindings):
            raise Unreadable(f"{owner.module} makes attributes at run time")
        return found

    def _follow(self, owner: Definition, name: str, node: ast.AST, depth: int) -> Definition | None:
        if isinstance(node, ast.Import):
            alias = next(a for a in node.names if (a.asname or a.name.partition(".")[0]) == name)
            return self.find(alias.name if alias.asname else name, depth)
        if not isinstance(node, ast.ImportFrom):
            return Definition(owner.module, node, isinstance(owner.node, ast.ClassDef))
        if (module := self.origin_of(owner.module, node)) is None:
            return None
        original = next((a.name for a in node.names if (a.asname or a.name) == name), name)
        if module == owner.module:  # `from . import child`
            return self.find(f"{module}.{original}", depth)
        return self.find(f"{module}:{original}", depth)


def is_for_type_checkers(node: ast.If) -> bool:
    return ast.unparse(node.test).rpartition(".")[2] == "TYPE_CHECKING" and not isinstance(
        node.test, ast.UnaryOp
    )


def _bindings(scope: ast.AST, for_type_checkers: bool = False) -> Iterator[tuple[str, ast.AST]]:
    """The names that a module or class binds, also under `if`, `try` and `with`."""
    never_runs = isinstance(scope, ast.If) and is_for_type_checkers(scope) and not for_type_checkers
    for node in getattr(scope, "orelse", ()) if never_runs else ast.iter_child_nodes(scope):
        if isinstance(node, Function | ast.ClassDef):
            yield node.name, node
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from ((alias.asname or alias.name.partition(".")[0], node) for alias in node.names)
        elif isinstance(node, ast.Assign) or (isinstance(node, ast.AnnAssign) and node.value):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                names = (
                    n for n in ast.walk(target) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
                )
                yield from ((name.id, node) for name in names)
        elif isinstance(node, ast.If | ast.Try | ast.ExceptHandler | ast.With | ast.For):
            yield from _bindings(node, for_type_checkers)


def _is_setter(node: Function | ast.ClassDef) -> bool:
    return any(ast.unparse(decorator).endswith((".setter", ".deleter")) for decorator in node.decorator_list)
