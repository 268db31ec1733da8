"""Warns when the model generates many tokens that the drafter's list lacks: it can never draft those."""

import time
from collections.abc import Callable, Iterable

from radiance_hooks.engine import board, runtime
from radiance_hooks.hooks.draft_head import HOOK

QUIET = 600.0  # seconds between warnings


class Share:
    """Posts each window's share of hits as `metric`. Below `least` it calls `warn`, at most once in `QUIET`."""

    def __init__(
        self,
        least: float,
        window: int,
        warn: Callable[[float, int], None],
        metric: str = "draft_list_coverage",
    ) -> None:
        self._least, self._window, self._warn, self._metric = least, window, warn, metric
        self._hits, self._total = 0.0, 0
        self._quiet_until = 0.0

    def count(self, hits: float, total: int) -> None:
        self._hits += hits
        self._total += total
        if self._total >= self._window:
            share = self._hits / self._total
            board.post("metrics", self._metric, share)
            if share < self._least and time.monotonic() >= self._quiet_until:
                self._quiet_until = time.monotonic() + QUIET
                self._warn(share, self._total)
            self._hits, self._total = 0.0, 0


class Watch:
    def __init__(self, listed: Iterable[int], least: float, window: int) -> None:
        self._listed, self._share = frozenset(listed), Share(least, window, _warn)

    def count(self, tokens: list[int]) -> None:
        self._share.count(sum(token in self._listed for token in tokens), len(tokens))


def _warn(coverage: float, tokens: int) -> None:
    reason = (
        f"the vocabulary list covers {coverage:.0%} of the last {tokens} generated tokens, and the "
        "others can never be drafted. Serve without a list, or make one for this traffic with "
        "`radiance-hooks vocab build`"
    )
    fields = {"hook": HOOK, "coverage": round(coverage, 4), "tokens": tokens, "reason": reason}
    runtime.emit("warning", "draft.outside_list", **fields)
