"""The launches. The host reads nothing from the card, so a CUDA graph can hold them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from radiance_kernels.sampling.pick import MOST_TOP_K, SCRATCH, pick, settle
from radiance_kernels.sampling.scan import CHUNK, GROUP, scan
from radiance_kernels.sampling.scores import Ids, Penalties, Rows, Settings
from radiance_kernels.sampling.shards import elect, nominate

KERNELS = scan, pick, settle, nominate, elect
MOST_VOCABULARY = 2**19  # one program holds the best score of every group


class Noise(NamedTuple):
    """Triton functions that give the random numbers, so that a seed gives the tokens that it gives elsewhere."""

    draw: Any  # (scores, ids, seed, position, temperature) -> the best score with its noise, and its place
    uniform: Any  # (seed, position) -> a number in (0, 1), against which a draft is judged


class Shard(NamedTuple):
    """One rank's part of the vocabulary."""

    ids: Ids
    # Joins the ranks' tensors along the first axis, in the order of their ids.
    gather: Callable[[Tensor], Tensor]


def sample(
    logits: Tensor,
    rows: Rows,
    settings: Settings,
    penalties: Penalties | None,
    noise: Noise,
    fixed_rates: Tensor | None = None,
    shard: Shard | None = None,
) -> Tensor:
    """An int64 token for each row. A row in which nothing can be drawn gets the token 0.

    Without `penalties`, the temperature and min-p count as applied too.
    """
    count, width = logits.shape
    ids = Ids(0, width, width) if shard is None else shard.ids
    if ids.vocabulary > MOST_VOCABULARY or logits.stride(1) != 1:
        raise ValueError(f"a row of logits must be contiguous, and have at most {MOST_VOCABULARY} entries")
    if penalties is not None and penalties.generated.shape[1] != ids.vocabulary:
        raise ValueError(f"the penalties are for {penalties.generated.shape[1]} tokens, not {ids.vocabulary}")
    chunks = -(-(ids.end - ids.first) // CHUNK.value)
    summaries = logits.new_empty((count, chunks * CHUNK.value // GROUP.value), dtype=torch.float32)
    scratch = logits.new_empty((count, SCRATCH), dtype=torch.int32)
    tokens = logits.new_empty(count, dtype=torch.int64)
    inputs = summaries, logits, logits.stride(0), rows, settings, penalties
    sizes = {"IDS": ids, "CHUNKS": chunks, "ALL_CHUNKS": triton.next_power_of_2(chunks), "ROOM": MOST_TOP_K}
    scan[count, chunks](*inputs, noise.draw, ids, MOST_TOP_K)
    if shard is None:
        pick[(count,)](tokens, scratch, *inputs, fixed_rates, noise.draw, noise.uniform, **sizes, num_warps=8)
        return tokens
    own = summaries.new_empty((count, 2 * MOST_TOP_K))
    nominate[(count,)](own, scratch, *inputs, **sizes, num_warps=8)
    ranks = len(nominations := shard.gather(own)) // count
    among = {"RANKS": ranks, "ALL_RANKS": triton.next_power_of_2(ranks), "ROOM": MOST_TOP_K}
    elect[(count,)](
        tokens, scratch, nominations, rows, settings, fixed_rates, *noise, penalties is not None, **among
    )
    return tokens


def verify(
    logits: Tensor,
    rows: Rows,
    starts: Tensor,
    most_drafts: int,
    settings: Settings,
    penalties: Penalties | None,
    noise: Noise,
    fixed_rates: Tensor | None = None,
    shard: Shard | None = None,
) -> tuple[Tensor, Tensor]:
    """Rejection sampling, for drafts that were the drafter's best tokens. `starts` bounds each request's rows.

    Returns each request's tokens, and how many of them count. With `fixed_rates`, the draft of each step is
    accepted with that probability, whatever it is.
    """
    picked = sample(logits, rows, settings, penalties, noise, fixed_rates, shard)
    requests, width = len(starts) - 1, most_drafts + 1
    sampled, counts = picked.new_empty((requests, width)), picked.new_empty(requests, dtype=torch.int32)
    settle[(requests,)](sampled, counts, picked, starts, width, triton.next_power_of_2(width), num_warps=1)
    return sampled, counts
