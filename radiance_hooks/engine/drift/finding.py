"""One result of a check."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "unused", "warning", "error"]  # unused: it is meant for other releases


@dataclass(frozen=True)
class Finding:
    status: Status
    check: str
    subject: str
    detail: str = ""
