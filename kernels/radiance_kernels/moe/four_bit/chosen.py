"""4-bit experts for any number of tokens, after another router has chosen them. `moe.grouping` describes the table."""

import bisect
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from radiance_kernels.common.checks import check_activation
from radiance_kernels.common.launch import for_tma, target_of
from radiance_kernels.moe.four_bit.gemms import gemms_for
from radiance_kernels.moe.four_bit.weights import FourBitExperts
from radiance_kernels.moe.grouping import add_up, most_groups
from radiance_kernels.moe.weights import MOST_EXPERTS

_MOST_PAIRS = 2**16  # that the table can name
_BLOCK = 1024


@triton.jit(do_not_specialize=["pairs", "entries"])
def queue(
    places: tl.tensor,
    counts: tl.tensor,
    table: tl.tensor,
    ids: tl.tensor,
    pairs: tl.tensor,
    entries: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Clears the table, and gives each pair a place among those of its expert. No result depends on the place."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(table + at, -1, at < entries)
    expert = tl.load(ids + at, at < pairs, -1)
    tl.store(places + at, tl.atomic_add(counts + expert, 1, expert >= 0, sem="relaxed"), expert >= 0)


@triton.jit(do_not_specialize=["pairs"])
def seat(
    table: tl.tensor,
    places: tl.tensor,
    counts: tl.tensor,
    ids: tl.tensor,
    pairs: tl.tensor,
    ALL_EXPERTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    expert = tl.load(ids + pair, pair < pairs, -1)
    needed = tl.cdiv(tl.load(counts + tl.arange(0, ALL_EXPERTS)), COLUMNS)
    first_group = tl.gather(tl.cumsum(needed, 0) - needed, tl.maximum(expert, 0), 0)
    place = tl.load(places + pair, expert >= 0, 0)
    tl.store(table + first_group * COLUMNS + place, expert << 16 | pair, expert >= 0)


class ChosenExperts:
    """A call gives the weighted sum of each token's experts. A padding row has the ids -1, and gets zeros."""

    def __init__(self, experts: FourBitExperts, top_k: int) -> None:
        if flaw := experts.flaw():
            raise ValueError(f"the experts cannot be read: {flaw}")
        count = experts.shape[0]
        if not 0 < top_k <= count <= MOST_EXPERTS:
            raise ValueError(f"top_k is {top_k} of {count} experts, and there may be {MOST_EXPERTS} at most")
        self.experts, self.top_k = experts, top_k
        self._target = target_of(experts.down.codes.device)
        shares, self.gemms = zip(*gemms_for(experts, top_k).items(), strict=True)
        # For each of `gemms`, the fewest tokens that it takes.
        self.token_buckets = (1, *(share * count // top_k + 1 for share in shares[:-1]))

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """`ids` and `weights` are [tokens, top_k]."""
        (tokens, hidden), experts = check_activation("x", x), self.experts
        found = hidden, x.dtype, x.device, ids.shape, weights.shape
        routes = tokens, self.top_k
        if found != (experts.shape[1], experts.activations, experts.down.codes.device, routes, routes):
            wanted = f"{experts.activations} [tokens, {experts.shape[1]}] beside the experts"
            raise ValueError(f"x must be {wanted}, and ids and weights [tokens, {self.top_k}]")
        x, ids, weights = for_tma(x), for_tma(ids.int()), for_tma(weights.float())
        out, together = torch.empty_like(x), _MOST_PAIRS // self.top_k // 16 * 16
        with torch.cuda.device(x.get_device()):  # Triton launches on the current device; -1 does nothing
            for first in range(0, tokens, together):
                self._run(*(each[first : first + together] for each in (out, x, ids, weights)))
        return out

    def _run(self, out: Tensor, x: Tensor, ids: Tensor, weights: Tensor) -> None:
        (count, hidden, width), pairs, target = self.experts.shape, ids.numel(), self._target
        (gate_up, down), columns = self.gemms[bisect.bisect(self.token_buckets, len(x)) - 1]
        table = ids.new_empty((most_groups(pairs, count, columns), columns))
        places, counts = ids.new_empty(pairs), ids.new_zeros(triton.next_power_of_2(count))
        queue[(triton.cdiv(table.numel(), _BLOCK),)](places, counts, table, ids, pairs, table.numel(), _BLOCK)
        seat[(triton.cdiv(pairs, _BLOCK),)](table, places, counts, ids, pairs, len(counts), columns, _BLOCK)
        between, parts, chunk = (
            x.new_empty((pairs, width)),
            x.new_empty((pairs, hidden)),
            math.gcd(hidden, 1024),
        )
        gate_up(between, x, table, 0)
        # An expert's result may pass float16's range until the router's weight has brought it back.
        early, late = (weights, None) if x.dtype == torch.float16 else (None, weights)
        down(parts, between, table, 0, pair_weights=early)
        sizes = count, 0, self.top_k, self.top_k, hidden, chunk
        add_up[hidden // chunk, len(x)](out, parts, ids, late, None, *sizes, target.pdl, **target.options)
