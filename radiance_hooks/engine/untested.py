"""A vLLM that is not one of the reviewed releases: which hooks stay off there, and what its user is told."""

import os
from collections.abc import Iterable
from pathlib import Path

from radiance_hooks.engine import references, scope, switches, versions
from radiance_hooks.engine.drift import record
from radiance_hooks.engine.events import EventLog
from radiance_hooks.engine.schema import Config, Hook

REMEDY = f"Set {switches.UNTESTED}=1 to try the hooks whose targets and kernels pass their checks"
_WARNED = f"_{switches.UNTESTED}_WARNED"  # children inherit it, so that a server warns once

Misfits = dict[str, dict[str, str]]  # reasons by hook and part. The part "" is the whole hook.


def why_off(config: Config, hook: Hook, found: Misfits) -> str | None:
    """Why the installed vLLM rules the whole hook out."""
    return scope.why_unmet(config, hook, versions.installed) or found.get(hook.name, {}).get("")


def misfits(config: Config, version: str | None) -> Misfits:
    """The first error that `doctor` finds in each hook. Unless vLLM's files are as reviewed, that takes seconds."""
    if version is None or (versions.is_far(version) and not config.untested_vllm):
        return {}
    checks_users = config.untested_vllm and versions.nearest_supported(version) is not None
    if not checks_users and _is_as_reviewed(filter(scope.is_bundled, config.hooks.values()), version):
        return {}
    from radiance_hooks.engine.drift import targets
    from radiance_hooks.engine.drift.release import Release

    release, found = Release.installed(), Misfits()
    for finding in targets.check_hooks(config, release, checks_users) if release else ():
        if finding.status == "error" and finding.subject:
            found.setdefault(finding.check, {}).setdefault(finding.part, finding.cause)
    return found


def warn(config: Config, version: str | None, found: Misfits, log: EventLog) -> None:
    reason = explain(config, version, found) if version else None
    said = f"{os.environ.get(switches.RUN_ID)} {version} {config.untested_vllm}"
    if reason and os.environ.get(_WARNED) != said:
        os.environ[_WARNED] = said
        log.emit("warning", "vllm.untested", vllm=version, reason=reason)


def explain(config: Config, version: str, found: Misfits) -> str | None:
    """The text of `caution`, followed by the hooks that stay off on this vLLM."""
    lead = caution(config, version)
    if not found:
        return lead
    lost = [
        f"{hook} for {part}" if part else hook
        for hook, parts in sorted(found.items())
        for part in ([""] if "" in parts else parts)
    ]
    lead = lead or f"This vLLM {version} differs from the release that we reviewed"
    return f"{lead}. These stay off: {', '.join(lost)}. `radiance-hooks doctor` gives the causes"


def about_installed(config: Config) -> str | None:
    """`explain`, for a command that may have failed because of the installed vLLM."""
    version = versions.installed("vllm")
    return version and explain(config, version, misfits(config, version))


def caution(config: Config, version: str) -> str | None:
    """What a user of this vLLM version must know, or None if it is a reviewed release."""
    if versions.is_reviewed(version):
        return None
    untested, reviewed = f"vLLM {version} is not among {scope.TESTED}", versions.reviewed_for(version)
    if config.untested_vllm:
        trial = f"{switches.UNTESTED} is set, so the hooks treat it as {reviewed}"
        return f"{untested}. {trial}. Compare the output with stock's"
    if versions.is_far(version):
        return f"{untested}, so the hooks that change the model are off. {REMEDY}"
    return f"{untested}. A hook runs only if the code that it relies on is as in {reviewed}"


def _is_as_reviewed(hooks: Iterable[Hook], version: str) -> bool:
    spec = references.find_spec("vllm")
    root = Path(spec.origin).parent.parent if spec and spec.origin else Path()
    return (
        record.hash_of_files(hooks, lambda file: (root / file).read_bytes()) == record.nearest(version).files
    )
