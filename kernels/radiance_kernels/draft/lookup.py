"""Drafts copied from a request's own tokens: what followed the longest earlier match of its last ones.

Where the copy and the model drafter disagree, the next step shows which was right. A request's *trust* counts that,
apart for matches inside and outside the drafter's window, and the copy replaces the drafts while it is positive.
That choice never depends on the present drafts, which keeps the rejection of sampled drafts exact.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

LONGEST = tl.constexpr(32)  # a match counts up to this many tokens, and among equals the latest wins
REPLACES_FROM = tl.constexpr(8)  # tokens of a match
_MOST_TRUST = tl.constexpr(3)
_ENDS = tl.constexpr(1 << 25)
_PARTS, _BLOCK, _LOGITS_BLOCK = 32, 2048, 8192


class Contexts(NamedTuple):
    """By the requests' slots."""

    tokens: Tensor  # [slots, most tokens]
    length: Tensor
    prefilled: Tensor  # the length with which the request came into its slot


class Memory(NamedTuple):
    """What one call leaves for the next, by slot."""

    copied_from: Tensor  # the first draft that is a copy
    disputed_at: Tensor  # the first position at which the copy and the drafter differ
    copys_token: Tensor
    drafters_token: Tensor
    was_far: Tensor
    trust_near: Tensor
    trust_far: Tensor


@triton.jit
def search(
    best: tl.tensor, slots: tl.tensor, contexts: tl.tuple, stride: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Each program's best match, as its length above the position of its last token."""
    slot = tl.load(slots + tl.program_id(0)).to(tl.int64)
    tokens, last = contexts.tokens + slot * stride, tl.load(contexts.length + slot) - 1
    found = 0
    for first in range(tl.program_id(1) * BLOCK, last, tl.num_programs(1) * BLOCK):
        ends = first + tl.arange(0, BLOCK)
        matches, length, latest = ends < last, 0, first
        while (latest >= 0) & (length < LONGEST):
            matches &= ends >= length
            matches &= tl.load(tokens + ends - length, matches) == tl.load(tokens + last - length)
            latest = tl.max(tl.where(matches, ends, -1), 0)
            length += 1
            found = tl.maximum(found, tl.where(latest >= 0, length * _ENDS + latest, 0))
    tl.store(best + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), found)


@triton.jit
def _settle_dispute(
    memory: tl.tuple, slot: tl.tensor, tokens: tl.tensor, length: tl.tensor, is_new: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The trust in near and in far matches. A new request starts with the drafter for near ones."""
    at, was_far = tl.load(memory.disputed_at + slot), tl.load(memory.was_far + slot)
    token = tl.load(tokens + at, (at > 0) & (at < length), -2)
    won = (token == tl.load(memory.copys_token + slot)).to(tl.int32)
    won -= (token == tl.load(memory.drafters_token + slot)).to(tl.int32)
    near = tl.load(memory.trust_near + slot) + won * (1 - was_far)
    far = tl.load(memory.trust_far + slot) + won * was_far
    near = tl.where(is_new, -1, tl.minimum(tl.maximum(near, -_MOST_TRUST), _MOST_TRUST))
    far = tl.where(is_new, 1, tl.minimum(tl.maximum(far, -_MOST_TRUST), _MOST_TRUST))
    return near, far


@triton.jit
def copy(
    out: tl.tensor,
    counts: tl.tensor,
    best: tl.tensor,
    slots: tl.tensor,
    contexts: tl.tuple,
    stride: tl.tensor,
    memory: tl.tuple,
    drafts: tl.tensor,
    sampled: tl.tensor,
    rejected: tl.tensor,
    window: tl.tensor,
    vocabulary: tl.tensor,
    DRAFTED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROOM: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    slot = tl.load(slots + row).to(tl.int64)
    tokens, length = contexts.tokens + slot * stride, tl.load(contexts.length + slot)
    is_new = length <= tl.load(contexts.prefilled + slot) + 1
    near, far = _settle_dispute(memory, slot, tokens, length, is_new)
    accepted = tl.load(sampled + row) - 1 - tl.load(memory.copied_from + slot)
    verified = accepted + tl.load(rejected + row)

    found = tl.max(tl.load(best + row * PARTS + tl.arange(0, PARTS)), 0)
    source, is_long = found % _ENDS + 1, found // _ENDS >= REPLACES_FROM
    distance, place = tl.maximum(length - source, 1), tl.arange(0, ROOM)
    copied = tl.load(tokens + source + place % distance, found > 0, 0)  # a run that repeats goes on repeating
    copied = tl.where((copied >= 0) & (copied < vocabulary), copied, 0)  # an image's placeholder may be none
    drafted = tl.load(drafts + row * DRAFTED + place, place < DRAFTED, -1).to(tl.int32)
    is_far = distance > window
    copied_from = tl.where(is_long & (tl.where(is_far, far, near) > 0), 0, DRAFTED)
    tl.store(out + row * WIDTH + place, tl.where(place < copied_from, drafted, copied), place < WIDTH)

    differs = tl.min(tl.where(is_long & (drafted >= 0) & (drafted != copied), place, ROOM), 0)
    tl.debug_barrier()
    tl.store(memory.copied_from + slot, copied_from)
    tl.store(memory.disputed_at + slot, tl.where(differs < ROOM, length + differs, 0))
    tl.store(memory.copys_token + slot, tl.sum(tl.where(place == differs, copied, 0), 0))
    tl.store(memory.drafters_token + slot, tl.sum(tl.where(place == differs, drafted, 0), 0))
    tl.store(memory.was_far + slot, is_far.to(tl.int32))
    tl.store(memory.trust_near + slot, near)
    tl.store(memory.trust_far + slot, far)
    tl.atomic_add(counts, tl.where(is_new, 0, tl.maximum(verified, 0)).to(tl.int64))
    tl.atomic_add(counts + 1, tl.where(is_new, 0, tl.maximum(accepted, 0)).to(tl.int64))


@triton.jit
def mark_certain(
    logits: tl.tensor,
    marks: tl.tensor,
    drafts: tl.tensor,
    slots: tl.tensor,
    copied_from: tl.tensor,
    vocabulary: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    slot = tl.load(slots + tl.program_id(0)).to(tl.int64)
    if tl.load(copied_from + slot) == 0:
        row = slot * tl.num_programs(1) + tl.program_id(1)
        token = tl.load(drafts + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1))
        ids = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
        tl.store(
            logits + row * vocabulary + ids, tl.where(ids == token, 0.0, -float("inf")), ids < vocabulary
        )
        tl.store(marks + row, token)


@triton.jit
def unmark(logits: tl.tensor, marks: tl.tensor, slots: tl.tensor, vocabulary: tl.tensor) -> None:
    row = tl.load(slots + tl.program_id(0)).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    token = tl.load(marks + row)
    tl.store(logits + row * vocabulary + token, -float("inf"), token >= 0)
    tl.debug_barrier()
    tl.store(marks + row, -1)


class Lookup:
    """Turns each request's `drafted` drafts into `width`, in two launches and with no wait on the host.

    `window` is the number of tokens that the drafter sees. `counts` has the copies verified and those accepted.
    """

    def __init__(self, contexts: Contexts, drafted: int, width: int, window: int, vocabulary: int) -> None:
        slots, device = len(contexts.tokens), contexts.tokens.device
        if contexts.tokens.shape[1] > _ENDS.value:
            raise ValueError(f"a context may have at most {_ENDS.value} tokens")
        self._drafted, self._limits = drafted, (window, vocabulary)
        self._memory = Memory(*(contexts.tokens.new_zeros(slots) for _ in Memory._fields))
        self._best = torch.zeros(slots, _PARTS, dtype=torch.int32, device=device)
        self._marks = torch.full((slots, drafted), -1, device=device)
        self._out = torch.zeros(slots, width, dtype=torch.int64, device=device)
        self.counts = torch.zeros(2, dtype=torch.int64, device=device)

    def __call__(
        self, contexts: Contexts, slots: Tensor, drafts: Tensor, sampled: Tensor, rejected: Tensor
    ) -> Tensor:
        """`sampled` and `rejected` count each request's tokens in the step that has just been verified."""
        stride, out = contexts.tokens.stride(0), self._out[: len(drafts)]
        search[len(drafts), _PARTS](self._best, slots, contexts, stride, _BLOCK)
        copy[len(drafts),](
            *(out, self.counts, self._best, slots, contexts, stride, self._memory),
            *(drafts.contiguous(), sampled, rejected, *self._limits),
            DRAFTED=self._drafted,
            WIDTH=out.shape[1],
            ROOM=triton.next_power_of_2(out.shape[1]),
            PARTS=_PARTS,
            num_warps=1,
        )
        return out

    def mark_certain(self, logits: Tensor, slots: Tensor) -> None:
        """Gives each copy all of the probability in the drafter's `logits`, which are [slots, drafts, vocabulary]."""
        grid = len(slots), self._drafted, triton.cdiv(logits.shape[2], _LOGITS_BLOCK)
        mark_certain[grid](
            logits, self._marks, self._out, slots, self._memory.copied_from, logits.shape[2], _LOGITS_BLOCK
        )

    def unmark(self, logits: Tensor, slots: Tensor) -> None:
        """Call it before the drafter runs again. DFlash2 clears only the logits that it wrote itself."""
        unmark[len(slots), self._drafted](logits, self._marks, slots, logits.shape[2], num_warps=1)
