"""vLLM's objects as attributes, by their names in names.toml. One that this vLLM lacks raises `MissingName`."""

from typing import Any

from radiance_hooks import binding
from radiance_hooks.engine.drift import declared


def __getattr__(name: str) -> Any:
    if name not in declared.places():
        raise AttributeError(f"{name} is not declared in {declared.FILE}")
    return binding.resolve(name)
