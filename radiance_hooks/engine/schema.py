"""What a config means, as frozen types."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Enabled = bool | Literal["auto"]

VERBS = ("wrap", "replace", "add", "call")
KINDS = ("function", "method", "staticmethod", "classmethod", "property", "class", "value")
PROCESSES = ("worker", "engine", "api", "any")
PHASES = ("convert", "serve", "fuse", "merge", "verify")

COMPILE_KEY = "compile_key"
LIFECYCLE = "lifecycle"


@dataclass(frozen=True)
class Patch:
    target: str
    verb: str
    value: str
    requires: tuple[str, ...] = ()
    when: str | None = None
    kind: str | None = None
    signature: tuple[str, ...] | None = None
    part: str = ""  # what is lost if it does not fit this vLLM, where that is less than the whole hook

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    @property
    def attribute(self) -> str:
        return self.target.partition(":")[2]


@dataclass(frozen=True)
class Step:
    """A post-load step: `step` runs for each module of the class `layer`, or once for the whole model."""

    step: str
    layer: str | None = None
    requires: tuple[str, ...] = ()
    phase: str | None = None
    part: str = ""
    called: str = ""  # what users call such layers, for a model that has none


@dataclass(frozen=True)
class Hook:
    name: str
    summary: str = ""
    enabled: Enabled = True
    requires: tuple[str, ...] = ()
    when: str | None = None
    after: tuple[str, ...] = ()
    affects_graph: bool = True
    fires: str = "on_call"
    options: Mapping[str, Any] = field(default_factory=dict)
    paths: tuple[str, ...] = ()
    aliases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    uses: tuple[str, ...] = ()
    patch: tuple[Patch, ...] = ()
    post_load: tuple[Step, ...] = ()
    # Where things came from does not make two hooks differ, so these two are not compared.
    defined_in: str = field(default="", compare=False)
    decided_by: str = field(default="", compare=False)
    process: str = "worker"  # where it is expected to fire

    @property
    def variable(self) -> str:
        return "RADIANCE_HOOK_" + self.name.upper().replace("-", "_")

    def option_variable(self, option: str) -> str:
        return f"{self.variable}__{option.upper().replace('-', '_')}"

    @property
    def needs(self) -> tuple[str, ...]:
        """The hooks without which this one is skipped."""
        needed = [COMPILE_KEY] * self.affects_graph + [LIFECYCLE] * bool(self.post_load)
        return tuple(name for name in needed if name != self.name)

    @property
    def code(self) -> tuple[str, ...]:
        """Every `module:name` that the hook runs."""
        found = [self.when, *(step.step for step in self.post_load)]
        found += [reference for patch in self.patch for reference in (patch.value, patch.when)]
        return tuple(dict.fromkeys(reference for reference in found if reference))


@dataclass(frozen=True)
class LogSettings:
    file: str | None = None
    level: str = "info"
    format: str = "console"


@dataclass(frozen=True)
class Config:
    hooks: Mapping[str, Hook]  # in the order in which they are applied
    strict: bool = False
    require: tuple[str, ...] = ()
    log: LogSettings = LogSettings()
    user_file: str | None = None
    ignored_variables: tuple[str, ...] = ()
    untested_vllm: bool = False  # try the hooks on a vLLM release that is not supported
    race: str = "auto"  # or "on", "off" or "tune"

    def lacking(self, hook: Hook) -> str | None:
        """Why `hook` is skipped, if a hook that it needs is switched off."""
        off = [name for name in hook.needs if not self.hooks[name].enabled]
        return f"it needs {' and '.join(off)}" if off else None
