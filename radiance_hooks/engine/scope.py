"""Which hooks the installed versions rule out, before any source is read."""

from radiance_hooks.engine import config as configuration
from radiance_hooks.engine import versions
from radiance_hooks.engine.schema import Config, Hook

TESTED = f"the tested releases, {versions.SUPPORTED[0]} to {versions.SUPPORTED[-1]}"


def is_bundled(hook: Hook) -> bool:
    return hook.defined_in == str(configuration.BUNDLED)


def follows_releases(hook: Hook) -> bool:
    """Whether it is a bundled hook that depends on vLLM's release. A user's hook goes by `requires` alone."""
    return is_bundled(hook) and bool(hook.requires)


def versions_for(config: Config, hook: Hook, installed: versions.VersionOf) -> versions.VersionOf:
    """The versions that the requirements of a hook and its patches go by."""
    return versions.on_trial(hook.requires, installed) if config.untested_vllm else installed


def why_unmet(config: Config, hook: Hook, installed: versions.VersionOf) -> str | None:
    version = installed("vllm")
    if version and follows_releases(hook) and versions.is_far(version) and not config.untested_vllm:
        return f"vLLM {version} is too far from {TESTED}"
    return versions.unmet(hook.requires, versions_for(config, hook, installed))
