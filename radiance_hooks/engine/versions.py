"""Checks `requires` against what is installed."""

import os
from collections.abc import Callable, Iterable
from importlib import metadata

from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

VersionOf = Callable[[str], str | None]

RECORDS = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "binding", "reviewed")
# The vLLM releases that have a record.
SUPPORTED = tuple(sorted((name[:-5] for name in os.listdir(RECORDS) if name.endswith(".json")), key=Version))


def installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def is_reviewed(version: str) -> bool:
    """A vendor's build, such as 0.36.0+cu129, counts. A nightly and a release candidate do not."""
    return version.partition("+")[0] in SUPPORTED


def reviewed_for(version: str) -> str:
    """The reviewed release that `version` is compared with: the newest that it is not older than."""
    if _is_unnumbered(version):
        return SUPPORTED[-1]
    earlier = [each for each in SUPPORTED if Version(each) <= Version(Version(version).base_version)]
    return earlier[-1] if earlier else SUPPORTED[0]


def is_far(version: str) -> bool:
    """Whether it is neither in the range of the reviewed releases nor the next minor release."""
    if _is_unnumbered(version):
        return True
    given, oldest, newest = map(Version, (version, SUPPORTED[0], SUPPORTED[-1]))
    return not (oldest.major, oldest.minor) <= (given.major, given.minor) <= (newest.major, newest.minor + 1)


def nearest_supported(version: str | None) -> str | None:
    """The supported vLLM release that is most like `version`. None if that is supported itself, or absent."""
    if version is None:
        return None
    if _is_unnumbered(version) or Version(version).release[:2] > Version(SUPPORTED[-1]).release[:2]:
        return SUPPORTED[-1]
    return SUPPORTED[0] if Version(version).release[:2] < Version(SUPPORTED[0]).release[:2] else None


def on_trial(requires: Iterable[str], version_of: VersionOf) -> VersionOf:
    """The versions that a hook goes by under `RADIANCE_UNTESTED_VLLM`.

    An untested vLLM counts as the nearest supported one, unless the hook was written for its number.
    """
    version = version_of("vllm")
    nearest = nearest_supported(version)
    if nearest is None or not (_is_unnumbered(str(version)) or unmet(requires, version_of)):
        return version_of

    def pretended(name: str) -> str | None:
        return nearest if name == "vllm" else version_of(name)

    return version_of if unmet(requires, pretended) else pretended


def _is_unnumbered(version: str) -> bool:
    """A build from a checkout without tags is called 0.1.dev1 or the like, however new its source is."""
    try:
        parsed = Version(version)
    except InvalidVersion:
        return True
    return parsed.release[:2] <= (0, 1)


def unmet(requires: Iterable[str], version_of: VersionOf = installed) -> str | None:
    """Why the requirements do not hold, or None if they do."""
    for text in requires:
        requirement = Requirement(text)
        if requirement.marker is not None and not requirement.marker.evaluate():
            continue
        version = version_of(requirement.name)
        if version is None:
            return f"requires {text}, and {requirement.name} is not installed"
        try:  # a nightly or a vendor's build counts as the release that it is numbered after
            holds = requirement.specifier.contains(Version(version).base_version)
        except InvalidVersion:
            holds = False
        if not holds:
            return f"requires {text}, and {requirement.name} is {version}"
    return None
