"""The record of a reviewed vLLM release. It holds hashes and names, and none of vLLM's code."""

import ast
import contextlib
import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from radiance_hooks.engine import versions
from radiance_hooks.engine.drift import declared
from radiance_hooks.engine.schema import Hook

if TYPE_CHECKING:
    from radiance_hooks.engine.drift.release import Release
    from radiance_hooks.engine.drift.source import Source

_ARGUMENTS = "vllm.engine.arg_utils"
_MEANINGLESS = ("annotation", "returns", "ctx", "kind", "type_comment")


@dataclass(frozen=True)
class Record:
    version: str
    files: str  # one hash of all the files that the hooks name. While it holds, nothing else need be read.
    absent: list[str]  # the declared names that this release lacks
    hashes: dict[str, str | None]  # of the reviewed functions
    fields: dict[str, str]  # of each config class, with spaces between them

    @property
    def path(self) -> Path:
        return Path(versions.RECORDS, f"{self.version}.json")

    def text(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=1) + "\n"


@functools.cache
def nearest(version: str) -> Record:
    """The record that this version of vLLM is compared with."""
    return Record(**json.loads(Path(versions.RECORDS, f"{versions.reviewed_for(version)}.json").read_text()))


def take(release: "Release", source: "Source", hooks: Iterable[Hook]) -> Record:
    configs = [name for name, _ in release.sources() if name.startswith("vllm.config.")]
    modules = filter(None, map(source.find, [*configs, _ARGUMENTS]))
    classes = (node for module in modules for node in ast.walk(module.node) if isinstance(node, ast.ClassDef))
    fields = {
        node.name: " ".join(ast.unparse(line.target) for line in node.body if isinstance(line, ast.AnnAssign))
        for node in classes
    }
    return Record(
        release.version,
        hash_of_files(hooks, release.read),
        [name for name in declared.places() if not exists(source, name)],
        {reference: hash_of_code(source, reference) for reference in declared.reviewed()},
        {name: listed for name, listed in sorted(fields.items()) if listed},
    )


def exists(source: "Source", name: str) -> bool:
    return any(
        source.find(module) and source.provides(module, attribute)
        for module, attribute in declared.places()[name]
    )


def hash_of_files(hooks: Iterable[Hook], read: Callable[[str], bytes]) -> str:
    """`read` gives the content of a file such as "vllm/envs.py"."""
    named = [*declared.reviewed(), *(module for places in declared.places().values() for module, _ in places)]
    for hook in hooks:
        named += [
            *hook.uses,
            *(patch.target for patch in hook.patch),
            *(step.layer or "" for step in hook.post_load),
        ]
    digest = hashlib.sha256()
    for stem in sorted({reference.partition(":")[0].replace(".", "/") for reference in named}):
        for file in (f"{stem}.py", f"{stem}/__init__.py") if stem.startswith("vllm") else ():
            with contextlib.suppress(OSError, KeyError):  # a wheel raises the second
                digest.update(file.encode() + read(file))
    return digest.hexdigest()[:16]


def hash_of_code(source: "Source", reference: str) -> str | None:
    found = source.find(reference)
    return None if found is None else hashlib.sha256(repr(_meaning(found.node)).encode()).hexdigest()[:16]


def _meaning(value: Any) -> Any:
    """The code without its layout, docstrings and annotations. Unlike `ast.dump`, it is the same in every Python."""
    if isinstance(value, list):
        return [part for part in map(_meaning, value) if part != []]
    if not isinstance(value, ast.AST):
        return ascii(value)
    if isinstance(value, ast.Expr) and isinstance(value.value, ast.Constant):
        return []
    if isinstance(value, ast.JoinedStr):  # some Pythons add empty pieces to an f-string
        return _meaning([piece for piece in value.values if getattr(piece, "value", None) != ""])
    fields = ((name, part) for name, part in ast.iter_fields(value) if name not in _MEANINGLESS)
    return [
        type(value).__name__,
        *((name, _meaning(part)) for name, part in fields if part not in (None, [])),
    ]
