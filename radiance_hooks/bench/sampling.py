"""The sampling settings of the requests that are timed."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from radiance_hooks.engine.errors import nearest

_TOP_K = {"temperature": 1, "top_k": 20, "top_p": 0.95}
NAMED: dict[str, Mapping[str, float]] = {
    "qwen": _TOP_K | {"presence_penalty": 1.5},
    "top-k": _TOP_K,
    "temperature": {"temperature": 1},
    "greedy": {"temperature": 0},
}


class _Setting(NamedTuple):
    kind: type[int] | type[float]
    neutral: float | None
    allows: Callable[[float], bool]
    allowed: str


_PENALTY = _Setting(float, 0, lambda value: -2 <= value <= 2, "a number from -2 to 2")
_SETTINGS = {
    "temperature": _Setting(float, 1, lambda value: 0 <= value <= 2, "a number from 0 to 2"),
    "top_k": _Setting(int, 0, lambda value: -1 <= value < 2**31, "a whole number, or 0 for all tokens"),
    "top_p": _Setting(float, 1, lambda value: 0 < value <= 1, "a number above 0 and at most 1"),
    "min_p": _Setting(float, 0, lambda value: 0 <= value <= 1, "a number from 0 to 1"),
    "presence_penalty": _PENALTY,
    "frequency_penalty": _PENALTY,
    "repetition_penalty": _Setting(float, 1, lambda value: 0 < value < math.inf, "a number above 0"),
    "seed": _Setting(int, None, lambda value: 0 <= value < 2**63, "a whole number from 0 on"),
}


class Sampling(NamedTuple):
    name: str
    settings: Mapping[str, float]

    def in_full(self) -> dict[str, float]:
        """A server would take every setting that a request leaves out from the model's generation config."""
        neutral = {key: setting.neutral for key, setting in _SETTINGS.items() if setting.neutral is not None}
        return {**neutral, **self.settings}


def parse(text: str) -> Sampling:
    """A name, settings such as `temperature=0.6,top_p=0.9`, or a name and then settings. Raises a ValueError."""
    parts = [part.strip() for part in text.split(",")]
    base = parts[0] if "=" not in parts[0] else None
    if base is not None and base not in NAMED:
        raise ValueError(f"give one of {', '.join(NAMED)}, or settings such as temperature=0.6,top_p=0.9")
    given: dict[str, float] = {}
    for part in parts[base is not None :]:
        key, _, value = (word.strip() for word in part.partition("="))
        if key not in _SETTINGS:
            raise ValueError(f"{key!r} is no sampling setting. {nearest(key, _SETTINGS)}")
        if key in given:
            raise ValueError(f"{key} is given twice")
        given[key] = _number(key, value)
    return Sampling(",".join(parts), {**NAMED.get(base or "", {}), **given})


def _number(key: str, text: str) -> float:
    setting = _SETTINGS[key]
    try:
        value = setting.kind(text)
    except ValueError:
        value = math.nan
    if not setting.allows(value):
        raise ValueError(f"{key} takes {setting.allowed}, not {text!r}")
    return value


QWEN, GREEDY = parse("qwen"), parse("greedy")
