"""The launches. The host reads nothing from the card, so a CUDA graph can hold them."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from radiance_kernels.sampling.pick import MOST_TOP_K, SCRATCH, pick, settle
from radiance_kernels.sampling.scan import CHUNK, GROUP, scan
from radiance_kernels.sampling.scores import Penalties, Rows, Settings

KERNELS = scan, pick, settle
MOST_VOCABULARY = 2**19  # one program holds the best score of every group


class Noise(NamedTuple):
    """Triton functions that give the random numbers, so that a seed gives the tokens that it gives elsewhere."""

    draw: Any  # (scores, ids, seed, position, temperature) -> the best score with its noise, and its place
    uniform: Any  # (seed, position) -> a number in (0, 1), against which a draft is judged


def sample(
    logits: Tensor,
    rows: Rows,
    settings: Settings,
    penalties: Penalties | None,
    noise: Noise,
    fixed_rates: Tensor | None = None,
) -> Tensor:
    """An int64 token for each row. A row in which nothing can be drawn gets the token 0.

    Without `penalties`, the temperature and min-p count as applied too.
    """
    count, vocabulary = logits.shape
    if vocabulary > MOST_VOCABULARY or logits.stride(1) != 1:
        raise ValueError(f"a row of logits must be contiguous, and have at most {MOST_VOCABULARY} entries")
    if penalties is not None and penalties.generated.shape[1] != vocabulary:
        raise ValueError(f"the penalties are for {penalties.generated.shape[1]} tokens, not {vocabulary}")
    chunks, stride = -(-vocabulary // CHUNK.value), logits.stride(0)
    summaries = logits.new_empty((count, chunks * CHUNK.value // GROUP.value), dtype=torch.float32)
    scratch = logits.new_empty((count, SCRATCH), dtype=torch.int32)
    tokens = logits.new_empty(count, dtype=torch.int64)
    scan[count, chunks](
        summaries, logits, stride, rows, settings, penalties, noise.draw, vocabulary, MOST_TOP_K
    )
    pick[(count,)](
        tokens,
        scratch,
        summaries,
        logits,
        stride,
        rows,
        settings,
        penalties,
        fixed_rates,
        DRAW=noise.draw,
        UNIFORM=noise.uniform,
        VOCABULARY=vocabulary,
        CHUNKS=chunks,
        ALL_CHUNKS=1 << (chunks - 1).bit_length(),
        ROOM=MOST_TOP_K,
        num_warps=8,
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
) -> tuple[Tensor, Tensor]:
    """Rejection sampling, for drafts that were the drafter's best tokens. `starts` bounds each request's rows.

    Returns each request's tokens, and how many of them count. With `fixed_rates`, the draft of each step is
    accepted with that probability, whatever it is.
    """
    picked = sample(logits, rows, settings, penalties, noise, fixed_rates)
    requests, width = len(starts) - 1, most_drafts + 1
    sampled, counts = picked.new_empty((requests, width)), picked.new_empty(requests, dtype=torch.int32)
    settle[(requests,)](sampled, counts, picked, starts, width, triton.next_power_of_2(width), num_warps=1)
    return sampled, counts
