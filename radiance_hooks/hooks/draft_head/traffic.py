"""Warns when the model generates many tokens that the drafter's list lacks: it can never draft those."""

import time
from collections.abc import Iterable
from typing import Any

from radiance_hooks.engine import runtime
from radiance_hooks.hooks.draft_head import HOOK

QUIET = 600.0  # seconds between warnings


class Watch:
    def __init__(self, listed: Iterable[int], least: float, window: int) -> None:
        self._listed, self._least, self._window = frozenset(listed), least, window
        self._seen = self._covered = 0
        self._quiet_until = 0.0

    def follow(self, scheduler: Any) -> None:
        """The scheduler is wrapped as an object: users may bring their own class."""
        update = scheduler._update_request_with_output

        def update_and_count(*args: Any, **kwargs: Any) -> Any:
            result = update(*args, **kwargs)
            self.count(result[0])
            return result

        scheduler._update_request_with_output = update_and_count

    def count(self, tokens: list[int]) -> None:
        self._seen += len(tokens)
        self._covered += sum(token in self._listed for token in tokens)
        if self._seen >= self._window:
            coverage = self._covered / self._seen
            if coverage < self._least and time.monotonic() >= self._quiet_until:
                self._quiet_until = time.monotonic() + QUIET
                self._warn(coverage)
            self._seen = self._covered = 0

    def _warn(self, coverage: float) -> None:
        reason = (
            f"the vocabulary list covers {coverage:.0%} of the last {self._seen} generated tokens, and the "
            "others can never be drafted. Serve without a list, or make one for this traffic with "
            "`radiance-hooks vocab build`"
        )
        fields = {"hook": HOOK, "coverage": round(coverage, 4), "tokens": self._seen, "reason": reason}
        runtime.emit("warning", "draft.outside_list", **fields)
