"""The engine's errors."""

import os
from collections.abc import Iterable


class ConfigError(Exception):
    """A config file or a switch is wrong. vLLM refuses to start."""


class HookError(RuntimeError):
    """A hook failed, or did not fire, where serving must not go on."""


class Unconcerned(str):
    """A post-load step's reason that only says that a layer is none of the hook's business. Any other outranks it."""

    __slots__ = ()


class KernelError(RuntimeError):
    """A post-load step's kernel does not import, compile or agree. The layer stays stock, with a warning."""


class PatchError(Exception):
    """One patch does not fit its target."""


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, PatchError | KernelError) else f"{type(error).__name__}: {error}"


def locate(error: Exception) -> dict[str, object]:
    """The `file` and `line` in a hook's code that led to `error`. Empty if it arose in the engine alone."""
    import traceback

    engine = os.path.dirname(__file__)
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        places.append((error.filename, error.lineno))
    places = [place for place in places if not place[0].startswith(("<", engine + os.sep))]
    if not places or isinstance(error, PatchError):
        return {}
    home = os.path.dirname(places[0][0])  # beyond its own folder, it has called into a library
    is_own = [
        place[0].startswith(home + os.sep) and "site-packages" not in place[0][len(home) :]
        for place in places
    ]
    file, line = [place for place, own in zip(places, is_own, strict=True) if own or place is places[0]][-1]
    return {"file": file, "line": line}


def nearest(name: str, valid: Iterable[str]) -> str:
    """A sentence that names the valid name closest to `name`."""
    import difflib

    by_lower = {choice.lower(): choice for choice in valid}
    close = difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0)
    return f"The nearest valid name is {by_lower[close[0]]!r}." if close else "There are none to choose from."
