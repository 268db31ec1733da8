"""In the scheduler: which requests have their further drafts verified in the next step.

The workers always hand over all drafts, and this only shortens the lists. So no choice here can change a result.
"""

import array
import collections
import statistics
import time
from typing import Any

import radiance_hooks
from radiance_hooks.hooks.draft_lookup import HOOK
from radiance_hooks.hooks.draft_lookup.sizes import Sizes

_MATCH = 6  # last tokens that must have come before, for a request to count as copying
_SAMPLES, _FEWEST_SAMPLES = 9, 3  # timings of one kind of step
_FORGET_EVERY = 2048  # steps, because their costs change with the length of the contexts
_FOLLOWS, _RECOVERS = 0.25, 0.02  # how fast a request's gain moves in a wide step, and in a narrow one


class Copying:
    """One request's state. `gain` is the number of tokens that it can expect from the further drafts."""

    def __init__(self, sizes: Sizes) -> None:
        self._drafted, self._hope = sizes.drafted, (sizes.verified - sizes.drafted) / 2
        self._tokens, self._misses = bytearray(), 0  # wide steps in a row that brought nothing
        self.gain, self.lasts, self.pace = self._hope, False, 1

    def note(self, tokens: Any, verified: int, sampled: int) -> None:
        self.pace = min(sampled, self._drafted + 1)
        if verified > self._drafted:
            self.gain += _FOLLOWS * (sampled - self.pace - self.gain)
            self._misses = 0 if sampled > self.pace else self._misses + 1
        elif self.gain < self._hope:
            self.gain += _RECOVERS * (self._hope - self.gain) / max(1, self._misses)
        self.lasts = sampled > 0 and self._has_come_before(tokens)

    def _has_come_before(self, tokens: Any) -> bool:
        self._tokens += array.array("i", tokens[len(self._tokens) // 4 :])
        return self._tokens.rfind(self._tokens[-4 * _MATCH :], 0, -4) >= 0


class Widths:
    def __init__(self, sizes: Sizes, most_requests: int) -> None:
        self._sizes, self._most_requests = sizes, most_requests
        self._copying: dict[Any, Copying] = {}  # by vLLM's request
        self._seconds: dict[tuple[int, int], collections.deque[float]] = {}  # by all requests and wide ones
        self._steps, self._last_decoded = 0, 0.0

    def trim(self, running: list[Any]) -> None:
        wide = self._worth_widening(running) if len(running) <= self._most_requests else []
        if wide:
            radiance_hooks.fired(HOOK, site="wide")
        for request in running:
            if request not in wide:
                request.spec_token_ids = request.spec_token_ids[: self._sizes.drafted]

    def note(self, running: list[Any], scheduled: Any, output: Any) -> None:
        """Call it when the scheduler has taken in a step's output."""
        drafts = scheduled.scheduled_spec_decode_tokens
        self._time(scheduled, [len(each) for each in drafts.values()])
        watched = filter(_may_widen, running) if len(running) <= self._most_requests else ()
        self._copying = {each: self._copying.get(each) or Copying(self._sizes) for each in watched}
        places = {name: at for at, name in enumerate(output.req_ids)} if self._copying else {}
        for request, copying in self._copying.items():
            if (name := request.request_id) in drafts:
                sampled = len(output.sampled_token_ids[places[name]])
                copying.note(request.all_token_ids, len(drafts[name]), sampled)

    def _worth_widening(self, running: list[Any]) -> list[Any]:
        states = {each: self._copying[each] for each in running if each in self._copying}
        wide = [request for request, state in states.items() if state.lasts]
        usual = sum(states[each].pace if each in states else self._sizes.drafted for each in running)
        gain = sum(states[request].gain for request in wide)
        return wide if wide and 1 + gain / usual > self._cost(len(running), len(wide)) else []

    def _cost(self, requests: int, wide: int) -> float:
        """Of such a step, over that of a narrow one. Whichever of the two has not been timed is tried first."""
        narrow, widened = (self._seconds.get((requests, count), ()) for count in (0, wide))
        if len(narrow) < _FEWEST_SAMPLES:
            return float("inf")
        return 1 if len(widened) < _FEWEST_SAMPLES else statistics.median(widened) / statistics.median(narrow)

    def _time(self, scheduled: Any, drafts: list[int]) -> None:
        """From one output to the next, while every request decodes."""
        now, self._steps = time.perf_counter(), self._steps + 1
        if self._steps % _FORGET_EVERY == 0:
            self._seconds.clear()
        decodes = bool(drafts) and scheduled.total_num_scheduled_tokens == len(drafts) + sum(drafts)
        if decodes and self._last_decoded and len(drafts) <= self._most_requests:
            kind = len(drafts), sum(count > self._sizes.drafted for count in drafts)
            self._seconds.setdefault(kind, collections.deque(maxlen=_SAMPLES)).append(
                now - self._last_decoded
            )
        self._last_decoded = now if decodes else 0.0


def _may_widen(request: Any) -> bool:
    """The drafts decide which random numbers a request uses, so with a seed they must not depend on timings."""
    settings = request.sampling_params
    return settings is not None and (settings.seed is None or settings.temperature == 0)
