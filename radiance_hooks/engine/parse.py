"""Checks the tables of one file and lays them over the hooks known so far."""

import collections
import dataclasses
import difflib
import os
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NoReturn

from packaging.requirements import InvalidRequirement, Requirement

from radiance_hooks.engine.errors import ConfigError, nearest
from radiance_hooks.engine.schema import KINDS, PHASES, PROCESSES, VERBS, Enabled, Hook, Patch, Step

# A double underscore separates a hook from its option in a variable's name.
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]*([_-][A-Za-z0-9]+)*")
_TYPE_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a string",
    list: "an array",
    dict: "a table",
}


@dataclasses.dataclass(frozen=True)
class Entry:
    """A value and the place where it stands, so that every error names both."""

    file: str
    key: str
    value: Any

    def refuse(self, problem: str) -> NoReturn:
        raise ConfigError(f"{self.file}: {self.key or 'top level'}: {problem}")

    def expected(self, what: str) -> NoReturn:
        self.refuse(f"expected {what}, got {self.value!r:.200}")

    def of(self, kind: type) -> Any:
        if kind is float and type(self.value) is int and abs(self.value) < 1e308:
            return float(self.value)
        if type(self.value) is not kind:
            self.expected(_TYPE_NAMES[kind])
        return self.value

    def table(self, valid: Collection[str] | None = None, noun: str = "key") -> dict[str, "Entry"]:
        entries = {k: Entry(self.file, f"{self.key}.{k}".lstrip("."), v) for k, v in self.of(dict).items()}
        for key, entry in entries.items():
            if valid is not None and key not in valid:
                entry.refuse(f"unknown {noun} {key!r}. {nearest(key, valid)}")
        return entries

    def each(self, read: Callable[["Entry"], Any]) -> tuple[Any, ...]:
        return tuple(read(Entry(self.file, f"{self.key}[{i}]", v)) for i, v in enumerate(self.of(list)))

    def text(self) -> str:
        return self.of(str)

    def choice(self, valid: Collection[str]) -> str:
        if self.text() not in valid:
            self.refuse(f"unknown value {self.value!r}. {nearest(self.value, valid)}")
        return self.value


def lay_over(hooks: Mapping[str, Hook], file: str, document: dict[str, Any]) -> dict[str, Hook]:
    """`hooks`, with the hooks that the file adds and the keys that it changes."""
    merged = dict(hooks)
    top = Entry(file, "", document).table(["hooks"])
    for name, entry in (top["hooks"].table() if top else {}).items():
        merged[name] = _hook(name, entry, merged)
    return merged


def anchor_path(path: str, folder: Path) -> str:
    """`path` with `~` expanded, taken from `folder` if it is relative. An empty path stays unset."""
    return os.path.normpath(folder / os.path.expanduser(path)) if path else path


def _hook(name: str, entry: Entry, known: Mapping[str, Hook]) -> Hook:
    keys = entry.table([*_HOOK_KEYS, "options"])
    changes = {key: _HOOK_KEYS[key](value) for key, value in keys.items() if key != "options"}
    brings_code = bool(changes.get("patch") or changes.get("post_load"))
    base = known.get(name)
    if base is None:
        if not brings_code:
            entry.refuse(f"unknown hook {name!r}, and no patch that would define it. {nearest(name, known)}")
        if not _NAME.fullmatch(name):
            entry.refuse("a hook's name is letters and digits, joined by single underscores")
        base = Hook(name, defined_in=entry.file, decided_by=entry.file)
        if twin := next((hook for hook in known.values() if hook.variable == base.variable), None):
            entry.refuse(f"{base.variable} would switch both this hook and {twin.name!r}")
    if "enabled" in changes:
        changes["decided_by"] = entry.file
    if "aliases" in changes:
        changes["aliases"] = {**base.aliases, **changes["aliases"]}
    hook = dataclasses.replace(base, **changes)
    if "options" in keys:
        hook = dataclasses.replace(hook, options=_options(keys["options"], hook, may_add=brings_code))
    _check_option_names(entry, hook)
    for patch, count in collections.Counter(hook.patch).items():
        if count > 1:
            entry.refuse(f"the same patch of {patch.target} is there {count} times")
    return hook


def _options(table: Entry, hook: Hook, may_add: bool) -> dict[str, Any]:
    options = dict(hook.options)
    for name, entry in table.table(None if may_add else options, "option").items():
        if not _NAME.fullmatch(name):
            entry.refuse("an option's name is letters and digits, joined by single underscores")
        if name not in options and difflib.get_close_matches(name, hook.options, cutoff=0.75):
            entry.refuse(f"unknown option {name!r}. {nearest(name, hook.options)}")
        kind = type(options.get(name, entry.value))
        if kind not in _TYPE_NAMES:
            entry.expected("a boolean, a number, a string, an array or a table")
        options[name] = entry.of(kind)
        if name in hook.paths:
            options[name] = anchor_path(entry.text(), Path(entry.file).parent)
    return options


def _check_option_names(entry: Entry, hook: Hook) -> None:
    texts = [name for name, value in hook.options.items() if isinstance(value, str)]
    for name in hook.paths:
        if name not in texts:
            entry.refuse(f"paths names {name!r}, which is no string option. {nearest(name, texts)}")
    valid = ["enabled", *hook.options]
    for variable, names in hook.aliases.items():
        for name in names:
            if name not in valid:
                entry.refuse(f"the alias {variable} sets the unknown option {name!r}. {nearest(name, valid)}")


def _patch(entry: Entry) -> Patch:
    keys = entry.table(["target", *VERBS, *_PATCH_KEYS])
    verbs = [verb for verb in VERBS if verb in keys]
    if len(verbs) != 1:
        entry.refuse(f"a patch has one of {', '.join(VERBS)}; this has {' and '.join(verbs) or 'none'}")
    if "target" not in keys:
        entry.refuse("the key 'target' is missing")
    verb, target = verbs[0], keys["target"]
    if verb == "call" and not _dotted(target.text()):
        target.expected("a bare module name, as 'call' takes")
    return Patch(
        target.text() if verb == "call" else _reference(target),
        verb,
        _reference(keys[verb]),
        **{key: read(keys[key]) for key, read in _PATCH_KEYS.items() if key in keys},
    )


def _step(entry: Entry) -> Step:
    keys = entry.table(_STEP_KEYS)
    if "step" not in keys:
        entry.refuse("the key 'step' is missing")
    return Step(**{key: _STEP_KEYS[key](value) for key, value in keys.items()})


def _dotted(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def _reference(entry: Entry) -> str:
    module, _, attribute = entry.text().partition(":")
    if not (_dotted(module) and _dotted(attribute)):
        entry.expected("'package.module:name'")
    return entry.value


def _requirement(entry: Entry) -> str:
    try:
        Requirement(entry.text())
    except InvalidRequirement:
        entry.expected("a requirement such as 'vllm>=0.29,<0.36'")
    return entry.value


def _enabled(entry: Entry) -> Enabled:
    if type(entry.value) is not bool and entry.value != "auto":
        entry.expected('true, false or "auto"')
    return entry.value


def _aliases(table: Entry) -> dict[str, tuple[str, ...]]:
    return {
        variable: entry.each(Entry.text) if isinstance(entry.value, list) else (entry.text(),)
        for variable, entry in table.table().items()
    }


def _signature(entry: Entry) -> tuple[str, ...]:
    names = tuple(name.strip() for name in entry.text().split(",") if name.strip())
    if not all(name.lstrip("*").isidentifier() for name in names):
        entry.expected("parameter names, as in 'self, x, *args'")
    return names


Readers = dict[str, Callable[[Entry], Any]]
_REQUIRES: Readers = {"requires": lambda entry: entry.each(_requirement)}
_STEP_KEYS: Readers = {
    "step": _reference,
    "layer": _reference,
    "phase": lambda entry: entry.choice(PHASES),
    "called": Entry.text,
    "part": Entry.text,
    **_REQUIRES,
}
_PATCH_KEYS: Readers = {
    "when": _reference,
    "kind": lambda entry: entry.choice(KINDS),
    "signature": _signature,
    "part": Entry.text,
    **_REQUIRES,
}
_HOOK_KEYS: Readers = {
    "summary": Entry.text,
    "enabled": _enabled,
    "when": _reference,
    "after": lambda entry: entry.each(Entry.text),
    "affects_graph": lambda entry: entry.of(bool),
    "fires": lambda entry: entry.choice(("on_call", "explicit")),
    "process": lambda entry: entry.choice(PROCESSES),
    "paths": lambda entry: entry.each(Entry.text),
    "aliases": _aliases,
    "uses": lambda entry: entry.each(_reference),
    "patch": lambda entry: entry.each(_patch),
    "post_load": lambda entry: entry.each(_step),
    **_REQUIRES,
}
