"""Builds the config: the bundled file, other packages' files, the user's file, then the environment."""

import dataclasses
import graphlib
import os
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path

from radiance_hooks.engine import parse, references, switches, toml_file
from radiance_hooks.engine.errors import ConfigError, nearest
from radiance_hooks.engine.finder import CONFIG_VARIABLE
from radiance_hooks.engine.schema import Config, Hook

PACKAGE = Path(__file__).absolute().parent.parent
BUNDLED = PACKAGE / "hooks.toml" if (PACKAGE / "hooks.toml").exists() else PACKAGE.parent / "hooks.toml"
ENTRY_POINT_GROUP = "radiance_hooks"


def load(environment: Mapping[str, str] = os.environ) -> Config:
    hooks = parse.lay_over({}, str(BUNDLED), toml_file.read(str(BUNDLED)))
    for file in _package_files():
        laid = parse.lay_over(hooks, file, toml_file.read(file))
        for name, hook in hooks.items():
            if laid[name] is not hook:
                raise ConfigError(f"{file}: hooks.{name}: {hook.defined_in} already defines this hook")
        hooks = laid
    user_file = environment.get(CONFIG_VARIABLE) or None
    if user_file:
        user_file = os.path.abspath(os.path.expanduser(user_file))
        hooks = parse.lay_over(hooks, user_file, toml_file.read(user_file))
    hooks = {hook.name: switches.apply(hook, environment) for hook in _ordered(hooks, user_file)}
    if switches.flag(environment, switches.MASTER) is False:
        hooks = {
            n: dataclasses.replace(h, enabled=False, decided_by=switches.MASTER) for n, h in hooks.items()
        }
    return Config(
        hooks,
        strict=bool(switches.flag(environment, "RADIANCE_STRICT")),
        require=switches.required(environment, hooks),
        log=switches.log_settings(environment),
        user_file=user_file,
        ignored_variables=switches.unknown(environment, hooks.values()),
        untested_vllm=bool(switches.flag(environment, switches.UNTESTED)),
        race=switches.race(environment),
    )


def _package_files() -> Iterator[str]:
    """The file of each entry point: `pkg` means its `hooks.toml`, `pkg:other.toml` another beside it."""
    for point in sorted(metadata.entry_points(group=ENTRY_POINT_GROUP), key=lambda point: point.name):
        package, _, name = point.value.partition(":")
        spec = references.find_spec(package.strip())
        folders = list(spec.submodule_search_locations or ()) if spec else []
        if not folders:
            raise ConfigError(f"entry point {point.name} = {point.value!r}: there is no package {package!r}")
        yield str(Path(folders[0], name.strip() or "hooks.toml"))


def _ordered(hooks: Mapping[str, Hook], user_file: str | None) -> list[Hook]:
    """Sorts the hooks so that each follows those in its `after`. Hooks of the same depth keep the file's order."""
    sorter = graphlib.TopologicalSorter[str]()
    for hook in hooks.values():
        for name in hook.after:
            if name not in hooks:
                where = f"{user_file or hook.defined_in}: hooks.{hook.name}.after"
                raise ConfigError(f"{where}: unknown hook {name!r}. {nearest(name, hooks)}")
        sorter.add(hook.name, *hook.after)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1]
        where = user_file or hooks[cycle[0]].defined_in
        raise ConfigError(f"{where}: 'after' forms a cycle: {' -> '.join(cycle)}") from None
    written = {name: at for at, name in enumerate(hooks)}
    ordered: list[Hook] = []
    while sorter.is_active():
        ready = sorted(sorter.get_ready(), key=written.__getitem__)
        ordered += [hooks[name] for name in ready]
        sorter.done(*ready)
    return ordered
