"""Checks `requires` against what is installed."""

from collections.abc import Callable, Iterable
from importlib import metadata

from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

VersionOf = Callable[[str], str | None]


def installed(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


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
