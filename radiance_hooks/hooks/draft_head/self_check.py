"""While serving, measures how often the full head's top tokens are among the coarse pass's candidates.

The head keeps the first hidden state of its latest draft, also when a CUDA graph replays it. Every few steps
that state is put aside, and a few of them at a time go through the target's full head. The result comes to the
host in the background and is read at a later step, so no step waits for the device.

All ranks count the same steps, so they reach the head's collective together.
"""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

import radiance_hooks
from radiance_hooks.engine import runtime
from radiance_hooks.hooks.draft_head import HOOK
from radiance_hooks.hooks.draft_head.traffic import Share

if TYPE_CHECKING:
    from radiance_hooks.hooks.draft_head.head import DraftHead

BATCH = 8  # states for one reading of the full head. They fit the coarse pass's first tile, which is compiled


class SelfCheck:
    def __init__(self, head: "DraftHead", every: int, least: float, window: int, top: int = 1) -> None:
        self._top = top
        self._head, self._every, self._batch = head, every, min(BATCH, window)
        self._share = Share(least, window, _warn, "draft_head_agreement")
        self._steps = 0
        self._states: list[Tensor] = []
        self._on_gpu = head.latest.is_cuda
        self._unread: list[tuple[Tensor, torch.cuda.Event | None]] = []

    def step(self) -> None:
        self._steps += 1
        if self._steps % self._every == 0:
            self._read_results()
            self._take_sample()

    @torch.inference_mode()
    def _take_sample(self) -> None:
        self._states.append(self._head.latest.clone())
        if len(self._states) == self._batch:
            self._check_states()
        self._head.latest.fill_(torch.nan)  # steps that go to the full head must not count this state again

    def _check_states(self) -> None:
        kept = self._head.kept_share(torch.cat(self._states), self._top)
        self._states.clear()
        if self._head.shard.rank == 0:  # the other ranks would say the same
            on_host = kept.to("cpu", non_blocking=True)
            self._unread.append(
                (on_host, torch.cuda.current_stream().record_event() if self._on_gpu else None)
            )

    def _read_results(self) -> None:
        while self._unread and ((copied := self._unread[0][1]) is None or copied.query()):
            if shares := [share for share in self._unread.pop(0)[0].tolist() if not math.isnan(share)]:
                kept = round(sum(shares) * self._top)
                radiance_hooks.fired(HOOK, site="self_check", kept=kept, lost=len(shares) * self._top - kept)
                self._share.count(sum(shares), len(shares))


def _warn(share: float, drafts: int) -> None:
    reason = (
        f"the full head's top token was among the coarse pass's candidates in only {share:.0%} of the last "
        f"{drafts} drafts that were checked, so fewer drafts are accepted. The output is not affected. Set "
        "RADIANCE_HOOK_DRAFT_HEAD__BITS=4, raise RADIANCE_HOOK_DRAFT_HEAD__CANDIDATES, or set "
        "RADIANCE_HOOK_DRAFT_HEAD=0 to draft with the full head"
    )
    runtime.emit(
        "warning", "draft.top_token_lost", hook=HOOK, share=round(share, 4), drafts=drafts, reason=reason
    )
