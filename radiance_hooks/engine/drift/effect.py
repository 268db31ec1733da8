"""Targets that exist, but that a patch would not reach: something took hold of the original as it was defined."""

import ast
import re

from radiance_hooks.engine.drift.source import Definition, Function, Source
from radiance_hooks.engine.schema import Patch

_RECORDS = {"Struct", "BaseModel", "NamedTuple"}
_ENUMS = {"Enum", "IntEnum", "StrEnum", "Flag", "IntFlag"}
_KEEPERS = {
    r"(\w+\.)*(field|model)_(validator|serializer)": "pydantic",
    r"\w*(router|app)\.(get|post|put|patch|delete|api_route|websocket|middleware)": "FastAPI",
    r"(\w+\.)*register_fake": "torch",
}
_NO_FUNCTIONS = r"(\w+\.)*(triton\.(jit|autotune|heuristics)|singledispatchmethod)"


def problem(source: Source, patch: Patch, target: Definition | None) -> str | None:
    """Why the patch cannot take effect. `target` is None for an attribute that is to be added."""
    path, _, name = patch.attribute.rpartition(".")
    owner = source.find(f"{patch.module}:{path}") if path else None
    for decorator in _decorators(target):
        for pattern, keeper in _KEEPERS.items():
            if re.fullmatch(pattern, decorator):
                return f"{keeper} keeps the original through @{decorator}, and would never call the patch"
        if patch.verb == "wrap" and re.fullmatch(_NO_FUNCTIONS, decorator):
            return f"@{decorator} makes it an object that cannot be wrapped: replace it, or wrap its caller"
    if owner is None or owner.kind != "class":
        return None
    bases = source.ancestry(owner)
    # vLLM's @config makes a dataclass.
    is_dataclass = any(
        decorator.rpartition(".")[2] in ("dataclass", "config") for decorator in _decorators(owner)
    )
    if name == "__post_init__" and "Struct" in bases:
        return "msgspec keeps the __post_init__ that the class was made with: patch a method that it calls"
    if name == "__post_init__" and is_dataclass and target is None and "config" not in _decorators(owner):
        return "a dataclass calls __post_init__ only if it was made with one: wrap __init__"
    if target is None:
        return None
    if name.startswith("__") and not name.endswith("__"):
        return f"Python renames a private name: the target is _{path.rpartition('.')[2].lstrip('_')}{name}"
    if target.kind == "value" and bases & _ENUMS:
        return "a member of an enum cannot be replaced"
    if (is_dataclass or bases & _RECORDS) and _is_field(target.node):
        return f"{name} is a field, and its default was copied when the class was made: wrap __init__"
    return None


def caveat(source: Source, patch: Patch) -> str | None:
    """Which calls would miss the patch, if the target's module registers it as a custom operator."""
    target = source.find(patch.target) if patch.verb in ("wrap", "replace") else None
    module = source.find(target.module) if target and target.kind == "function" else None
    if target is None or module is None or not isinstance(target.node, Function):
        return None
    for call in (node for node in ast.walk(module.node) if isinstance(node, ast.Call)):
        arguments = (*call.args, *(keyword.value for keyword in call.keywords))
        is_handed_over = any(isinstance(a, ast.Name) and a.id == target.node.name for a in arguments)
        if is_handed_over and "register" in ast.unparse(call.func) and call.col_offset <= 4:
            return f"line {call.lineno} of {target.module} registers the original: calls by that way miss the patch"
    return None


def _decorators(definition: Definition | None) -> list[str]:
    found = getattr(definition.node, "decorator_list", ()) if definition else ()
    return [ast.unparse(node.func if isinstance(node, ast.Call) else node) for node in found]


def _is_field(node: ast.AST) -> bool:
    return isinstance(node, ast.AnnAssign) and not re.search(r"ClassVar|init=False", ast.unparse(node))
