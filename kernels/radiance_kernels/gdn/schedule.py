"""A step's requests as tables on the device. The tables never move, so a CUDA graph can read them."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

CHUNK_TOKENS = 64  # of the chunked kernel, which can leave a checkpoint after each chunk


class Batch(NamedTuple):
    """What the host knows of a step. Each array has an entry for each request, in the order of their tokens."""

    lengths: NDArray[np.int32]
    fresh: NDArray[np.bool_]  # it starts from nothing, whatever its slot holds
    drafted: NDArray[np.bool_]  # it verifies drafts, so the state is kept after each of its tokens
    # A copy of the state is kept after this many tokens, in whole chunks. Zero means never.
    checkpoints: NDArray[np.int32]


class _Tables:
    """Named parts of one buffer. Each starts at a multiple of 16 bytes."""

    def __init__(self, sizes: dict[str, int], device: torch.device) -> None:
        ends = np.cumsum([-(-size // 4) * 4 for size in sizes.values()]).tolist()
        self.parts = {name: slice(at, at + sizes[name]) for name, at in zip(sizes, [0, *ends], strict=False)}
        with torch.inference_mode(False):
            self.buffer = torch.zeros(ends[-1], dtype=torch.int32, device=device)
            self.views = {name: self.buffer[part] for name, part in self.parts.items()}

    def on_host(self, whole: NDArray[np.int32]) -> dict[str, NDArray[np.int32]]:
        return {name: whole[part] for name, part in self.parts.items()}


class Schedule:
    """What all layers share. If it `chunks`, the last requests that are prefills are left to a chunked kernel.

    A request has `slots` slots in the cache, one and a further one for each draft. If the schedule `replays`, the
    cache is ReplaySSM's. Then only the first slot counts, and the requests that decode are left to `gdn_replay`.
    """

    def __init__(
        self,
        tokens: int,
        requests: int,
        slots: int,
        chunks: bool,
        device: torch.device,
        replays: bool = False,
    ) -> None:
        self.tokens, self.requests, self.slots, self.chunks = tokens, requests, slots, chunks
        self.replays, chunked = replays, self.most_chunked(tokens)
        self.slot_sizes = {
            "sources": requests * slots,  # where each request's history and states are read
            "homes": requests,  # where its history is written
            "replayed": requests,
            "checkpoint_slots": requests,
            "targets": tokens,  # where the state is written after each token
            "chunked_sources": chunked,
            "chunked_homes": chunked,
            "chunk_targets": tokens // CHUNK_TOKENS + 1,
        }
        self._picks = _Tables(self.slot_sizes, torch.device("meta"))
        sizes = {
            "counts": 3,  # all requests, those that are not chunked, and those up to the last that is replayed
            "owners": tokens,  # each token's request, or -1
            "starts": requests + 1,
            "ends": requests,  # of the tokens that run one by one
            "drafted": requests,
            "accepted": requests,
            "checkpoint_ends": requests,
            "chunked_starts": chunked + 1,
            "first_chunks": chunked + 1,
            "picks": len(self._picks.buffer),  # for `Slots`
        }
        self._tables = _Tables(sizes, device)
        self.views = self._tables.views

    def most_chunked(self, tokens: int) -> int:
        """In a step of this size. Each place for a request costs the kernel a little, even if it stays empty."""
        return self.chunks * max(8, tokens // 128)

    def write(self, batch: Batch, accepted: Tensor | None) -> None:
        """`accepted` counts each request's accepted tokens of the last step. Only requests with drafts need it."""
        count, total = len(batch.lengths), int(batch.lengths.sum())
        if count > self.requests or total > self.tokens or (batch.lengths[batch.drafted] > self.slots).any():
            raise ValueError(
                f"the step exceeds {self.requests} requests, {self.tokens} tokens or {self.slots} slots"
            )
        buffer = self._tables.buffer
        staged = torch.zeros(len(buffer), dtype=torch.int32, device="cpu", pin_memory=buffer.is_cuda)
        host = self._tables.on_host(staged.numpy())
        ends = np.cumsum(batch.lengths)
        starts = ends - batch.lengths
        unchunkable = np.flatnonzero(batch.drafted | (batch.lengths < 2))
        first = max(count - self.most_chunked(total), int(unchunkable[-1]) + 1 if len(unchunkable) else 0)
        replayed = self.replayed(batch)
        host["counts"][:] = count, first, np.flatnonzero(replayed).max(initial=-1) + 1
        host["ends"][:count] = np.where(replayed, starts, ends)
        host["owners"][:total], host["owners"][total:] = np.repeat(np.arange(count), batch.lengths), -1
        host["starts"][1 : count + 1] = ends
        host["drafted"][:count] = batch.drafted
        host["checkpoint_ends"][:count] = starts + batch.checkpoints
        host["chunked_starts"][:], host["chunked_starts"][: count - first] = total, starts[first:]
        host["first_chunks"][:] = host["chunked_starts"] // CHUNK_TOKENS
        self._pick(self._picks.on_host(host["picks"]), batch, starts, first)
        buffer.copy_(staged, non_blocking=True)
        if accepted is not None:
            self.views["accepted"][:count].copy_(accepted[:count])

    def replayed(self, batch: Batch) -> NDArray[np.bool_]:
        """Which requests continue from their ReplaySSM rings."""
        return self.replays & (batch.drafted if self.slots > 1 else (batch.lengths == 1) & ~batch.fresh)

    def copy_from(self, other: "Schedule") -> None:
        """In place of `write`, for a schedule of the same sizes."""
        self._tables.buffer.copy_(other._tables.buffer)

    def _pick(
        self, picks: dict[str, NDArray[np.int32]], batch: Batch, starts: NDArray[np.int64], first: int
    ) -> None:
        """Each entry is a place in the list that `Slots.write` makes. Place 0 stands for no slot."""
        count = len(starts)
        slots = 1 + np.arange(count * self.slots).reshape(count, self.slots)
        picks["replayed"][:count] = slots[:, 0] * self.replayed(batch)
        slots[self.replayed(batch)] = 0
        picks["sources"][: slots.size] = (slots * ~batch.fresh[:, None]).ravel()
        picks["homes"][:count] = slots[:, 0]
        picks["targets"][starts + batch.lengths - 1] = slots[:, 0]
        request, draft = np.nonzero(batch.drafted[:, None] & (np.arange(self.slots) < batch.lengths[:, None]))
        picks["targets"][starts[request] + draft] = slots[request, draft]
        picks["chunked_sources"][: count - first] = slots[first:, 0] * ~batch.fresh[first:]
        picks["chunked_homes"][: count - first] = slots[first:, 0]
        for at in np.flatnonzero(batch.checkpoints):
            end = starts[at] + batch.checkpoints[at]
            picks["checkpoint_slots"][at] = picks["targets"][end - 1] = 1 + slots.size + at
            picks["chunk_targets"][end // CHUNK_TOKENS - 1] = 1 + slots.size + at


class Slots:
    """A schedule's slots for the layers that share a block table. In every table, -1 stands for no slot."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, picks = schedule, schedule.views["picks"]
        self._tables = _Tables(schedule.slot_sizes, picks.device)
        self.views = schedule.views | self._tables.views

    def write(self, slots: Tensor, checkpoint_slots: Tensor | None) -> None:
        """After the schedule's `write`. `slots` is [requests, slots]. Slot 0 marks padding, and is never touched."""
        listed = [slots.new_zeros(1), slots.reshape(-1)] + (
            [] if checkpoint_slots is None else [checkpoint_slots]
        )
        buffer = self._tables.buffer
        torch.index_select(torch.cat(listed), 0, self.views["picks"], out=buffer)
        torch.threshold_(buffer, 0, -1)
