"""A row's token, from its summary. With drafts, an accepted draft is written as `~draft`, which is negative."""

import triton
import triton.language as tl

from radiance_kernels.sampling.scan import CHUNK, GROUP, MASS, PEAK, WINNER, WINNER_ID
from radiance_kernels.sampling.scores import NEVER, draft_of, scores_of
from radiance_kernels.sampling.selection import best_of

MOST_TOP_K = 64
SCRATCH = 4 * MOST_TOP_K  # int32 for each row


@triton.jit
def pick(
    tokens: tl.tensor,
    scratch: tl.tensor,
    summaries: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    rows: tl.tuple,
    settings: tl.tuple,
    penalties: tl.tuple,
    fixed_rates: tl.tensor,
    DRAW: tl.constexpr,
    UNIFORM: tl.constexpr,
    VOCABULARY: tl.constexpr,
    CHUNKS: tl.constexpr,
    ALL_CHUNKS: tl.constexpr,
    ROOM: tl.constexpr,
) -> None:
    """`ALL_CHUNKS` is `CHUNKS` as a power of two."""
    SHARE: tl.constexpr = CHUNK // GROUP
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(rows.slot + row).to(tl.int64)
    temperature, top_k = tl.load(settings.temperature + slot), tl.load(settings.top_k + slot)
    top_p, min_p = tl.load(settings.top_p + slot), tl.load(settings.min_p + slot)
    seed, position = tl.load(settings.seed + slot), tl.load(rows.position + row)
    draft, log_probability = draft_of(row, rows), tl.full((), NEVER, tl.float32)
    logits += row * stride
    summaries += row * (CHUNKS * SHARE)
    scratch += row * (4 * ROOM)
    if (temperature != 0.0) & (top_k <= ROOM):
        groups = tl.arange(0, ALL_CHUNKS * SHARE)
        peaks = tl.load(summaries + groups, groups < CHUNKS * SHARE, NEVER)
        chosen = best_of(peaks, groups, top_k, scratch, ROOM)[1]
        near = tl.reshape(chosen[:, None] * GROUP + tl.arange(0, GROUP)[None, :], [ROOM * GROUP])
        near_scores = scores_of(logits, near, row, slot, temperature, rows, penalties, VOCABULARY)
        x, ids = best_of(near_scores, near, top_k, scratch + 2 * ROOM, ROOM)
        best = tl.max(x, 0)
        if penalties is not None and min_p != 0.0:
            x = tl.where(x < best + tl.log(min_p), NEVER, x)
        if top_p < 1.0:
            x = _nucleus(x, best, top_p)
        if rows.step is not None:
            log_probability = tl.max(tl.where(ids == draft, x, NEVER), 0) - _log_sum(x, best, 1.0)
            x = tl.where(ids == draft, NEVER, x)
        winner, at = DRAW(x, ids, seed, position, temperature)
        token = tl.where(winner > NEVER, tl.sum(tl.where(tl.arange(0, ROOM) == at, ids, 0), 0), 0)
    else:
        chunks = tl.arange(0, ALL_CHUNKS)
        summary, exists = summaries + chunks * SHARE, chunks < CHUNKS
        first_best = tl.argmax(tl.load(summary + WINNER, exists, NEVER), 0)
        token = tl.load(summaries + first_best * SHARE + WINNER_ID).to(tl.int32)
        if rows.step is not None and temperature != 0.0:
            tops, masses = tl.load(summary + PEAK, exists, NEVER), tl.load(summary + MASS, exists, 0.0)
            alone = draft + tl.zeros([1], tl.int32)
            score = scores_of(logits, alone, row, slot, temperature, rows, penalties, VOCABULARY)
            log_probability = tl.max(score, 0) - _log_sum(tops, tl.max(tops, 0), masses)
    if rows.step is not None:
        luck = UNIFORM(seed, position)
        if fixed_rates is None:
            is_accepted = tl.where(temperature == 0.0, token == draft, log_probability > tl.log(luck))
        else:
            is_accepted = luck < tl.load(fixed_rates + tl.load(rows.step + row), draft >= 0, 0.0)
        token = tl.where(is_accepted & (draft >= 0), -1 - draft, token)
    tl.store(tokens + row, token)


@triton.jit
def _nucleus(x: tl.tensor, best: tl.tensor, top_p: tl.tensor) -> tl.tensor:
    """A token stays if those that come before it have less than `top_p` of the mass."""
    lanes, weights = tl.arange(0, x.shape[0]), tl.exp(x - best)
    is_before = (x[None, :] > x[:, None]) | ((x[None, :] == x[:, None]) & (lanes[None, :] < lanes[:, None]))
    before = tl.sum(tl.where(is_before, weights[None, :], 0.0), 1)
    return tl.where(before >= top_p * tl.sum(weights, 0), NEVER, x)


@triton.jit
def _log_sum(x: tl.tensor, best: tl.tensor, factors: tl.tensor) -> tl.tensor:
    return best + tl.log(tl.sum(factors * tl.exp(x - best), 0))


@triton.jit
def settle(
    sampled: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    starts: tl.tensor,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    request, lanes = tl.program_id(0), tl.arange(0, LANES)
    start = tl.load(starts + request)
    picked = tl.load(tokens + start + lanes, lanes < tl.load(starts + request + 1) - start, 0)
    tl.store(sampled + request * WIDTH + lanes, tl.where(picked < 0, -1 - picked, picked), lanes < WIDTH)
    tl.store(counts + request, 1 + tl.min(tl.where(picked < 0, LANES, lanes), 0))
