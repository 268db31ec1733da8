"""The cheap head itself. It knows nothing of vLLM, so that the benchmarks run the very code that serves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

import radiance_kernels as kernels
from radiance_hooks.hooks.draft_head.quantised import ByteRows, QuantisedHead
from radiance_kernels.draft import coarse_pass
from radiance_kernels.draft.coarse_copy import CoarseCopy, empty_leading
from radiance_kernels.draft.exact_pass import PICKS, WIDEST_SLICE

_ALIGNMENT = 16  # rows: matrix kernels are slower on other counts
_EXCHANGE = 2048  # listed rows that travel between ranks at a time


class Coarse(NamedTuple):
    bits: int
    candidates: int


@dataclass(frozen=True)
class Shard:
    """This rank's part of the full head: the first `count` rows of `module.weight` are the ids from `start`.

    For a quantised head, `module` is a `QuantisedHead`.
    """

    module: Any
    start: int
    count: int
    rank: int = 0
    ranks: int = 1
    all_reduce: Callable[[Tensor], Tensor] = lambda tensor: tensor
    all_gather: Callable[[Tensor], Tensor] = lambda tensor: tensor  # along the last dimension

    @property
    def source(self) -> Tensor | QuantisedHead:
        return self.module if isinstance(self.module, QuantisedHead) else self.module.weight


class DraftHead:
    """Scores the `listed` ids or all of them, either exactly or by a `coarse` pass and then exactly.

    All shapes are fixed and nothing waits for the device, so calls can be captured in a CUDA graph.
    A head that is not `filled` has its memory, and needs a `refresh` before its first use.
    """

    def __init__(
        self,
        shard: Shard,
        vocabulary: int,
        listed: Sequence[int] | None,
        coarse: Coarse | None,
        filled: bool = True,
    ) -> None:
        self.shard, self.vocabulary = shard, vocabulary
        self.listed = None if listed is None else sorted(listed)
        source = shard.source
        like = torch.empty(0, source.shape[1], dtype=source.dtype, device=source.device)
        if self.listed is None:
            ids, room = torch.arange(shard.start, shard.start + shard.count, device="cpu"), len(source)
        else:  # dealt out in turn: frequent tokens have low ids, and would otherwise all be on rank 0
            ids = torch.tensor(self.listed[shard.rank :: shard.ranks], dtype=torch.int64, device="cpu")
            room = -(-len(self.listed) // shard.ranks)
        self.row_count = len(ids)
        copies_rows = self.listed is not None and (
            coarse is None or shard.ranks > 1 or isinstance(source, QuantisedHead)
        )
        rows = torch.arange(len(ids), device="cpu") if copies_rows else ids - shard.start
        slices = 1 if coarse is None else _slices(room, coarse.candidates)
        self._layout = torch.stack([_deal(values, room, slices) for values in (rows, ids)])
        self.rows, self.ids = self._on_device = self._layout.to(like.device, copy=True)
        self._copy = like.new_empty(self.ids.numel(), like.shape[1]) if copies_rows else None
        self._bytes = ByteRows(source) if isinstance(source, QuantisedHead) and not copies_rows else None
        self.coarse = None if coarse is None else CoarseCopy.empty(like, self.ids.numel(), coarse.bits)
        self.leading = None if coarse is None else empty_leading(like, self.ids.numel())
        with torch.inference_mode(False):  # so that it can be written in either mode
            self.latest = like.new_full((1, like.shape[1]), torch.nan)  # the first state of the last draft
        if filled:
            self.refresh()

    @property
    def exchanges_rows(self) -> bool:
        """Whether `refresh` needs the other ranks."""
        return self.listed is not None and self.shard.ranks > 1

    @property
    def mode(self) -> str:
        return "coarse" if self.listed is None else "list" if self.coarse is None else "list+coarse"

    @property
    def nbytes(self) -> int:
        """The device memory that it adds."""
        parts = self._on_device, self._copy, self._bytes, self.coarse, self.leading, self.latest
        return sum(part.nbytes for part in parts if part is not None)

    @torch.no_grad()
    def refresh(self) -> None:
        """Derive everything again from the full head, in place."""
        self.restore_layout()
        if self._copy is not None:
            self._fetch_listed_rows(self._copy)
        if self._bytes is not None:
            self._bytes.fill()
        if self.coarse is not None:
            self.coarse.fill(self._bytes or self.table, self.rows.flatten(), self.leading)

    def restore_layout(self) -> None:
        """A deep sleep discards the indices too. Stale weights only draft badly; stray indices would crash."""
        self._on_device.copy_(self._layout)

    def warm_up(self, most_tokens: int) -> None:
        """Compile the coarse pass for every batch size, or the first large batch would wait for that."""
        for tokens in batch_sizes(most_tokens):
            self.candidates(self.latest.new_zeros(tokens, self.table.shape[1]))

    def top_tokens(self, hidden: Tensor) -> Tensor:
        """int64 [M], the same on every rank."""
        return self.top(hidden, 1)[1][:, 0]

    def top(self, hidden: Tensor, wanted: int) -> tuple[Tensor, Tensor]:
        """The best logits in fp32 and their int64 ids, both [M, wanted] and the same on every rank."""
        best = kernels.top_candidates(*self.candidates(hidden), wanted)
        return best if self.shard.ranks == 1 else kernels.top_candidates(*self._from_all_ranks(*best), wanted)

    def logits(self, hidden: Tensor, dtype: torch.dtype) -> Tensor:
        """[M, vocabulary], with -inf for every token that cannot be drafted, as verification must see it."""
        scores, ids = self._from_all_ranks(*self.candidates(hidden))
        return kernels.spread_candidates(scores, ids, self.vocabulary, dtype)

    def kept_share(self, hidden: Tensor, wanted: int = 1) -> Tensor:
        """fp32 [M]: the share of the exact top `wanted` tokens of this head's ids that are candidates.

        It reads the whole table. A state that is not finite gives NaN. All ranks must call it together.
        """
        rows = self.rows.flatten()
        logits = linear(hidden, self.table) if self._bytes is None else self.shard.module.logits(hidden)
        exact = logits.index_select(1, rows.clamp(min=0))
        score, place = exact.masked_fill_((rows < 0) | exact.isnan(), -torch.inf).topk(wanted)
        is_kept = (self.candidates(hidden)[1][:, None] == self.ids.flatten()[place][:, :, None]).any(2)
        scores, kept = self._from_all_ranks(score, is_kept.float())
        kept = kept.gather(1, scores.topk(wanted).indices).mean(1)
        return kept.masked_fill(~hidden.isfinite().all(1), torch.nan)

    @property
    def table(self) -> Tensor:
        """The rows that `rows` refers to: in 16 bits, or in int8 with `row_scales`."""
        if self._bytes is not None:
            return self._bytes.codes
        return self.shard.module.weight if self._copy is None else self._copy

    @property
    def row_scales(self) -> Tensor | None:
        return None if self._bytes is None else self._bytes.scales

    def candidates(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """This rank's exact logits and their ids, both [M, candidates]."""
        if self.coarse is None:
            return linear(hidden, self.table), self.ids.expand(len(hidden), -1)
        # A product rather than `copy_`, which would put a memcpy node between the kernels of a CUDA graph.
        torch.mul(hidden[:1].detach(), 1, out=self.latest[: len(hidden)])
        codes, scales, whitener, bits = self.coarse
        coarse = kernels.coarse_scores(linear(hidden, whitener), codes, scales, bits, self.leading)
        return kernels.rescore(hidden, coarse, self.table, self.rows, self.ids, self.row_scales)

    def _from_all_ranks(self, scores: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        if self.shard.ranks == 1:
            return scores, ids
        return gathered(scores, ids, self.shard.all_gather)

    def _fetch_listed_rows(self, copy: Tensor) -> None:
        source = self.shard.source
        wanted = torch.tensor(self.listed, device=copy.device) - self.shard.start
        for part, columns in (
            source.columns() if isinstance(source, QuantisedHead) else [(slice(None), source)]
        ):
            self._exchange_rows(columns, wanted, copy[:, part])

    def _exchange_rows(self, weight: Tensor, wanted: Tensor, copy: Tensor) -> None:
        """Each rank offers the rows that it owns and zeros for the others, so their sum is exact."""
        shard = self.shard
        for rows, room in zip(
            wanted.split(_EXCHANGE * shard.ranks), copy.zero_().split(_EXCHANGE), strict=False
        ):
            foreign = (rows < 0) | (rows >= shard.count)
            offered = weight[rows.masked_fill(foreign, 0)].masked_fill_(foreign[:, None], 0)
            mine = shard.all_reduce(offered.contiguous())[shard.rank :: shard.ranks]
            room[: len(mine)] = mine


def batch_sizes(most_tokens: int) -> list[int]:
    """One for each compiled variant of the coarse pass that batches of up to `most_tokens` use."""
    return sorted({min(tile.tokens, most_tokens) for tile in coarse_pass.TILES})


def gathered(scores: Tensor, ids: Tensor, all_gather: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """The scores and ids of all ranks, side by side. They travel in one fp32 tensor."""
    pairs = all_gather(torch.stack((scores.float(), ids.float()), dim=2).flatten(1))
    return pairs[:, 0::2], pairs[:, 1::2]


def _slices(rows: int, candidates: int) -> int:
    return max(min(-(-candidates // PICKS), -(-rows // _ALIGNMENT)), -(-rows // WIDEST_SLICE))


def _deal(values: Tensor, room: int, slices: int) -> Tensor:
    """int32 [slices, L], padded with -1. Neighbouring tokens are often rivals, so they go to different slices."""
    length = -(-room // (slices * _ALIGNMENT)) * _ALIGNMENT
    return pad(values.int(), (0, slices * length - len(values)), value=-1).view(length, slices).T.contiguous()
