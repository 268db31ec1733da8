"""Reads a TOML file as editors save it."""

import os
import re
import stat
import tomllib
from typing import Any

from radiance_hooks.engine.errors import ConfigError
from radiance_hooks.text import decode

MAX_BYTES = 1 << 20


def read(path: str) -> dict[str, Any]:
    text = _text(path)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        # Escaped, the line shows a pasted non-breaking space or curly quote for what it is.
        place = re.search(r"at line (\d+)", str(error))
        line = ": " + ascii(text.split("\n")[int(place[1]) - 1][:200]) if place else ""
        raise ConfigError(f"{path}: not valid TOML: {error}{line}") from None


def target_modules(path: str) -> set[str]:
    """The modules that a file targets. Never raises: a broken file is reported when one of them is imported."""
    try:
        try:
            hooks = read(path)["hooks"].values()
            targets = [patch["target"] for hook in hooks for patch in hook.get("patch", ())]
            return {target.partition(":")[0] for target in targets}
        except (ConfigError, AttributeError, KeyError, TypeError):
            return set(re.findall(r"""\btarget\s*=\s*["']([\w.]+)""", _text(path)))
    except ConfigError:
        return set()


def _text(path: str) -> str:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # every process reads it, so a pipe cannot serve
            raise ConfigError(f"{path}: the config must be a regular file")
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read the config: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path}: the config is larger than 1 MiB")
    try:
        text = decode(data)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}: line {line} is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise ConfigError(f"{path}: the config holds NUL bytes, as UTF-16 does. Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
