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
    part: str = ""  # what it costs, if that is less than the whole hook

    @property
    def cause(self) -> str:
        """The detail, with the subject unless the detail names its module."""
        if self.subject.partition(":")[0] in self.detail:
            return self.detail
        return ": ".join(filter(None, (self.subject, self.detail)))
