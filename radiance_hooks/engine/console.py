"""Which events the console format leaves out, because `hooks.ready` sums them up."""

import sys
from collections.abc import Iterable

from radiance_hooks.engine.records import Record


class Console:
    def __init__(self) -> None:
        self.expects_verdict = False  # the hook that writes `hooks.ready` is in force
        self.users_hooks: set[str] = set()  # those that are not bundled, until their firing has been shown
        self._undecided: set[str] = set()
        self._has_shown = False

    def follow(self, hooks: Iterable[str]) -> None:
        """Watches hooks that had not fired when this process answered the driver, to show it if they do later."""
        self._undecided = set(hooks)

    def shows(self, record: Record) -> bool:
        shown = not (self.expects_verdict and "vllm" in sys.modules) or self._adds_to_verdict(record)
        self._has_shown |= shown
        return shown

    def _adds_to_verdict(self, record: Record) -> bool:
        event = record["event"]
        if event == "run.joined":  # `report` needs it only to place the lines before it
            return self._has_shown
        if event == "hook.skipped" and record.get("untested") is True:  # `vllm.untested` speaks for all
            return False
        if record["level"] != "info" or not event.startswith("hook."):
            return True
        if event == "hook.fired":
            # A user's hook may fire in the API process, which the verdict does not cover.
            name = record["hook"]
            is_news = name in self._undecided or (name in self.users_hooks and "rank" not in record)
            if is_news:
                self._undecided.discard(name)
                self.users_hooks.discard(name)
            return is_news
        # `report --require` must know in which process such a hook was expected.
        return event == "hook.summary" and "process" in record and record["at"] == "ready"
