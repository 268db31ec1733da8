"""The engine's errors."""

from collections.abc import Iterable


class ConfigError(Exception):
    """A config file or a switch is wrong. vLLM refuses to start."""


class HookError(RuntimeError):
    """A hook failed, or did not fire, where serving must not go on."""


class KernelError(RuntimeError):
    """A post-load step's kernel does not import, compile or agree. The layer stays stock, with a warning."""


class PatchError(Exception):
    """One patch does not fit its target."""


def nearest(name: str, valid: Iterable[str]) -> str:
    """A sentence that names the valid name closest to `name`."""
    import difflib

    by_lower = {choice.lower(): choice for choice in valid}
    close = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0)
    return f"The nearest valid name is {by_lower[close[0]]!r}." if close else "There are none to choose from."
