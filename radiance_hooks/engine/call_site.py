"""Tells `Class.method(self)` from `self.method()`. To the function that is called, the two look the same.

A descriptor would see the difference, but torch.compile follows `super()` only to functions. It also rejects a
descriptor that poses as one: torch 2.11 on `self.method()`, and torch 2.14 on `Subclass.method(self)`.
"""

import dis
import functools
import inspect
import os
import sys
from types import CodeType
from typing import Any

_ENGINE = os.path.dirname(__file__)


def named_class(method: str) -> type | None:
    """The class through which the nearest caller outside the engine has named `method`, if it has."""
    frame: Any = sys._getframe(1)
    while frame.f_back and os.path.dirname(frame.f_code.co_filename) == _ENGINE:
        frame = frame.f_back
    names = _callee(frame.f_code, frame.f_lasti)
    if len(names) < 2 or names[-1] != method:
        return None
    found = frame.f_locals.get(names[0], frame.f_globals.get(names[0]))
    for name in names[1:-1]:
        found = inspect.getattr_static(found, name, None)
    return found if isinstance(found, type) else None


@functools.lru_cache(maxsize=256)
def _callee(code: CodeType, offset: int) -> tuple[str, ...]:
    """The dotted name that the latest call begins with. Empty if it calls anything else, such as `super().x`."""
    done = [step for step in dis.get_instructions(code) if step.offset <= offset and step.positions]
    while done and not done[-1].opname.startswith("CALL"):  # a coroutine starts only once it is awaited
        done.pop()

    def start(step: Any) -> tuple[int, int]:
        return step.positions.lineno, step.positions.col_offset

    # The instructions that load the callee begin where the whole call begins in the source.
    own = [step for step in done[:-1] if start(step) == start(done[-1])]
    if any(step.opname.startswith(("CALL", "BINARY", "LOAD_SUPER")) for step in own):
        return ()
    return tuple(
        step.argval for step in own if step.opname.startswith("LOAD") and isinstance(step.argval, str)
    )
