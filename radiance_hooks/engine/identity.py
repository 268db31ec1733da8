"""Digests of what is running: for the compile cache, and for comparing workers."""

import dataclasses
import functools
import hashlib
import json
from pathlib import Path
from typing import Any

from radiance_hooks import __version__
from radiance_hooks.engine import references, switches
from radiance_hooks.engine.applier import Engine
from radiance_hooks.engine.schema import Hook

_OURS = ("radiance_hooks", "radiance_kernels")
_HOSTS = ("vllm", "torch")  # too large to read, and vLLM's own key has their versions


def graph_key(engine: Engine) -> str | None:
    """A digest of the graph hooks that are in force and of what they decided. None if there are none."""
    active = [
        [_hook_digest(ledger.hook, engine), sorted(ledger.outcomes, key=repr)]
        for ledger in engine.in_force()
        if ledger.hook.affects_graph
    ]
    return _digest([_package_digest(), active]) if active else None


def fingerprint(engine: Engine) -> dict[str, str]:
    """What must be equal in every process of one server, part by part so that a difference can be named."""
    parts = {"the radiance_hooks package": f"{__version__} ({_package_digest()})"}
    if engine.config.untested_vllm:
        parts[switches.UNTESTED] = "1"
    for name, hook in engine.config.hooks.items():
        setting = f"enabled={hook.enabled} options={json.dumps(hook.options, sort_keys=True, default=str)}"
        parts[f"the hook {name}"] = f"{setting} ({_hook_digest(hook, engine)})" if hook.enabled else "off"
    return parts


def _hook_digest(hook: Hook, engine: Engine) -> str:
    declared = dataclasses.asdict(hook)
    for key in ("summary", "aliases", "defined_in", "decided_by"):
        del declared[key]
    user_file = engine.config.user_file
    sources = {_source_digest(reference.partition(":")[0], user_file) for reference in hook.code}
    return _digest([declared, sorted(sources)])


def _package_digest() -> str:
    return _digest([_source_digest(package, None) for package in _OURS])


@functools.cache
def _source_digest(module: str, user_file: str | None) -> str:
    """Covers the helpers that a module may import: its whole package, or its neighbours beside the config."""
    package = module.partition(".")[0]
    if package != module and package not in _HOSTS:
        return _source_digest(package, None if package in _OURS else user_file)
    spec = references.find_spec(module)
    files = [Path(spec.origin)] if spec and spec.origin and spec.has_location else []
    if spec and spec.submodule_search_locations and package not in _HOSTS:
        files = [file for folder in spec.submodule_search_locations for file in Path(folder).rglob("*.py")]
        files = [file for file in files if "_sitecustomize" not in file.parts]  # only a wheel has it here
    elif files and user_file and files[0].parent == Path(user_file).parent:
        folder = files[0].parent
        packages = [marker.parent for marker in folder.glob("*/__init__.py")]
        files = [*folder.glob("*.py"), *(file for inner in packages for file in inner.rglob("*.py"))]
    return _digest(
        [hashlib.sha256(file.read_bytes()).hexdigest() for file in sorted(files) if file.is_file()]
    )


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]
