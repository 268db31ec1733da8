"""Finds the settings that the user has made, and that the reviewed release did not have.

vLLM derives many fields of its config from others, so only the arguments that it starts from show what a user set.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

Fields = Mapping[str, str]  # the names of each config class's fields, with spaces between them


def unseen(settings: Any, known: Fields, path: str = "") -> Iterator[str]:
    """The dotted names of the settings that the user has changed and that are not `known`.

    `settings` is vLLM's `EngineArgs`, or one of the configs that it holds.
    """
    ours = [kind for kind in type(settings).__mro__ if kind.__name__ in known]  # a plug-in may add fields
    declared = {name for kind in ours for name in vars(kind).get("__annotations__", ())}
    seen = {name for kind in ours for name in known[kind.__name__].split()}
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name, None)
        if field.name not in declared or not field.init:
            continue
        if field.name not in seen:
            yield from [path + field.name] if value != _default(field) else []
        elif dataclasses.is_dataclass(value):
            yield from unseen(value, known, f"{path}{field.name}.")
        elif isinstance(value, dict) and (fields := known.get(field.name.title().replace("_", ""))):
            keys = (key.replace("-", "_") for key in value)  # such as those of speculative_config
            yield from (f"{path}{field.name}.{key}" for key in keys if key not in fields.split())


def _default(field: dataclasses.Field[Any]) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    if hasattr(field.default, "get_default"):  # pydantic's `Field`
        return field.default.get_default(call_default_factory=True)  # type: ignore[union-attr]
    return field.default
