"""One result of a check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    status: Literal["ok", "unused", "warning", "error"]  # unused: it is meant for other releases
    check: str
    subject: str
    detail: str = ""
