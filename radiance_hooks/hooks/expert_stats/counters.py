"""One model's counters on the device.

Python does not run when a CUDA graph replays, so the kernel learns which rows are real from `live`, a number
on the device. It is zero until a real step sets it, which leaves warm-up out.
"""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

import radiance_hooks
from radiance_hooks.binding import names
from radiance_hooks.formats.experts.stats_file import Layer
from radiance_hooks.hooks.expert_stats import HOOK
from radiance_hooks.hooks.expert_stats.rows import Ranks, share_of
from radiance_hooks.toolkit.idle import stand_idle
from radiance_kernels.moe.expert_count import count_experts

BYPASSED = "the MoE back end bypasses vLLM's router for some or all batches"


@dataclass
class Tap:
    name: str
    experts: int
    row: int  # in the counters
    can_wait: bool  # its routes are still intact at the end of the forward pass
    sharded: bool = False
    reason: str | None = None


class Totals(NamedTuple):
    counts: torch.Tensor
    sums: torch.Tensor
    tokens: torch.Tensor


class Routes(NamedTuple):
    tap: Tap
    ids: torch.Tensor
    weights: torch.Tensor
    first: int


class Counters:
    def __init__(self, part: str, ranks: Ranks) -> None:
        self.part, self.ranks = part, ranks
        self.taps: list[Tap] = []
        self.served = 0  # counted on the host, to check the device's figure against
        self._totals: Totals | None = None
        self._live = torch.zeros(1, dtype=torch.int32, device="cpu")
        self._live_on_host = 0
        self._last_to_wait: Tap | None = None
        self._waiting: list[Routes] = []
        self._waiting_in: Any = None
        self._said: set[str] = set()

    def tap(self, name: str, experts: int, can_wait: bool) -> Tap:
        tap = Tap(name, experts, len(self.taps), can_wait and radiance_hooks.options(HOOK)["batched"])
        self.taps.append(tap)
        if tap.can_wait:
            self._last_to_wait = tap
        return tap

    def leave_out(self, name: str, experts: int, reason: str) -> str:
        """List a layer in the file as not counted."""
        self.tap(name, experts, can_wait=False).reason = reason
        return reason

    def expect(self, tokens: int) -> None:
        """The next forward pass has this many real tokens, ahead of its padding."""
        if tokens != self._live_on_host:
            self._live_on_host = tokens
            self._live.fill_(tokens)

    def add(self, tap: Tap, ids: torch.Tensor, weights: torch.Tensor) -> None:
        """Count one layer's routes. Those that can wait share one launch, after the last such layer."""
        if not names.is_forward_context_available():  # a tuning run, or an encoder
            return
        context = names.get_forward_context()
        if self._totals is None:
            self._allocate(ids.device)
        share = share_of(len(ids), context, self.ranks)
        if share is None:
            tap.reason = "its router sees rows that are not the batch's tokens"
            self._stand_idle(tap.reason)
            return
        if share.start == share.stop:
            if self.ranks.tp_rank:
                self._stand_idle("tensor-parallel rank 0 counts the tokens that all ranks see")
            return
        tap.sharded |= share.sharded
        routes = Routes(tap, ids[share.start : share.stop], weights[share.start : share.stop], share.first)
        if not tap.can_wait:
            self._launch([routes])
            return
        if self._waiting_in is not context:  # a pass that bypassed the last layer must not leak into this one
            self._waiting, self._waiting_in = [], context
        self._waiting.append(routes)
        if tap is self._last_to_wait:
            waiting, self._waiting, self._waiting_in = self._waiting, [], None
            for _, group in itertools.groupby(enumerate(waiting), self._launch_key):
                self._launch([routes for _, routes in group])

    def copy_to_host(self) -> tuple[Totals | None, int]:
        """Start the copy on the current stream, and return without waiting for it."""
        if self._totals is None:
            return None, self.served
        return Totals(*(t.to("cpu", non_blocking=True, copy=True) for t in self._totals)), self.served

    def layers(self, totals: Totals | None, served: int) -> list[Layer]:
        """The file's entries, from a finished copy."""
        served = served if self.ranks.tp_rank == 0 else 0
        layers = []
        for tap in self.taps:
            tokens = int(totals.tokens[tap.row]) if totals else 0
            counts, weights, reason = None, None, tap.reason
            if totals and tokens:
                counts, weights = (_rows(table, tap, 1)[0].tolist() for table in totals[:2])
            if reason is None and tokens < served and not tap.sharded:
                reason = BYPASSED
            elif reason is None and not tokens:
                reason = "no token has reached it"
            layers.append(Layer(tap.name, self.part, tap.experts, tokens, served, counts, weights, reason))
        return layers

    def _stand_idle(self, reason: str) -> None:
        if reason not in self._said:
            self._said.add(reason)
            stand_idle(HOOK, reason, len(self.taps))

    def _allocate(self, device: torch.device) -> None:
        """In the first forward pass, because sleep mode discards what is allocated while a model loads."""
        shape = len(self.taps), max(tap.experts for tap in self.taps)
        with torch.inference_mode(False):
            self._live = self._live.to(device)
            self._totals = Totals(
                torch.zeros(shape, dtype=torch.int64, device=device),
                torch.zeros(shape, dtype=torch.float64, device=device),
                torch.zeros(shape[0], dtype=torch.int64, device=device),
            )

    def _launch_key(self, entry: tuple[int, Routes]) -> object:
        """Equal for neighbouring layers whose routes can be stacked and whose counters are adjacent."""
        at, (tap, ids, weights, first) = entry
        if self._totals is None or tap.experts < self._totals.counts.shape[1]:
            return at
        return tap.row - at, ids.shape, ids.dtype, weights.dtype, first

    def _launch(self, group: list[Routes]) -> None:
        assert self._totals is not None
        tap, ids, weights, first = group[0]
        if len(group) > 1:
            ids, weights = torch.stack([r.ids for r in group]), torch.stack([r.weights for r in group])
        else:
            ids, weights = ids[None], weights[None]
        counts, sums = (_rows(table, tap, len(group)) for table in self._totals[:2])
        count_experts(
            counts, sums, self._totals.tokens[tap.row :][: len(group)], ids, weights, self._live, first
        )
        radiance_hooks.fired(HOOK, site=self.part)


def _rows(table: torch.Tensor, first: Tap, layers: int) -> torch.Tensor:
    return table[first.row : first.row + layers, : first.experts]
