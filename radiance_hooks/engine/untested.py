"""A vLLM release that we have not tested: the warning, and the checks behind `RADIANCE_UNTESTED_VLLM`."""

import os

from radiance_hooks.engine import switches, versions
from radiance_hooks.engine.events import EventLog
from radiance_hooks.engine.schema import Config

REMEDY = f"Set {switches.UNTESTED}=1 to try the hooks whose targets and kernels pass their checks"
_WARNED = f"_{switches.UNTESTED}_WARNED"  # children inherit it, so that a server warns once


def warn(config: Config, version: str | None, log: EventLog) -> None:
    reason = caution(config, version) if version else None
    said = f"{os.environ.get(switches.RUN_ID)} {version} {config.untested_vllm}"
    if reason and os.environ.get(_WARNED) != said:
        os.environ[_WARNED] = said
        log.emit("warning", "vllm.untested", vllm=version, reason=reason)


def misfits(config: Config) -> dict[str, str]:
    """The first error that `doctor` finds in each hook. It takes seconds, as it reads vLLM's source."""
    from radiance_hooks.engine.drift import targets
    from radiance_hooks.engine.drift.release import Release

    release, found = Release.installed(), dict[str, str]()
    for finding in targets.check_hooks(config, release) if release else ():
        if finding.status == "error" and finding.subject:
            found.setdefault(finding.check, f"{finding.subject}: {finding.detail}")
    return found


def caution(config: Config, version: str) -> str | None:
    """What a user of this vLLM version must know, or None if it is a tested release."""
    nearest = versions.nearest_supported(version)
    if nearest is None:
        return (
            f"vLLM {version} is a nightly or a release candidate, and is not tested. The hooks treat it as the "
            "release that it is numbered after. `radiance-hooks doctor` checks their targets in it"
            if versions.is_prerelease(version)
            else None
        )
    tested = f"vLLM {version} is not among the tested releases, {versions.SUPPORTED[0]} to {versions.SUPPORTED[-1]}"
    if config.untested_vllm:
        trial = f"{switches.UNTESTED} is set, so the hooks treat it as {nearest}"
        return f"{tested}. {trial}. Compare the output with stock's"
    return f"{tested}, so the hooks that change the model are off. {REMEDY}"
