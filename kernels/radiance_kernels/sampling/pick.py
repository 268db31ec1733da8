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
    IDS: tl.constexpr,
    CHUNKS: tl.constexpr,
    ALL_CHUNKS: tl.constexpr,
    ROOM: tl.constexpr,
) -> None:
    """`ALL_CHUNKS` is `CHUNKS` as a power of two."""
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(rows.slot + row).to(tl.int64)
    temperature, top_k = tl.load(settings.temperature + slot), tl.load(settings.top_k + slot)
    top_p, min_p = tl.load(settings.top_p + slot), tl.load(settings.min_p + slot)
    seed, position = tl.load(settings.seed + slot), tl.load(rows.position + row)
    draft, source = draft_of(row, rows), (logits + row * stride, row, slot, temperature)
    summaries += row * (CHUNKS * (CHUNK // GROUP))
    if (temperature != 0.0) & (top_k <= ROOM):
        x, ids = best_tokens(
            summaries,
            scratch + row * (4 * ROOM),
            top_k,
            source,
            rows,
            penalties,
            IDS,
            CHUNKS,
            ALL_CHUNKS,
            ROOM,
        )
        wishes = temperature, top_p, min_p, seed, position
        token, log_probability = draw_among(
            x, ids, draft, wishes, DRAW, penalties is not None, rows.step is not None
        )
    else:
        _, token, log_mass, score = summed_up(
            summaries, source, draft, rows, penalties, IDS, CHUNKS, ALL_CHUNKS
        )
        log_probability = score - log_mass
    tl.store(
        tokens + row,
        judged(token, draft, log_probability, row, rows, (temperature, seed, position), fixed_rates, UNIFORM),
    )


@triton.jit
def best_tokens(
    summaries: tl.tensor,
    scratch: tl.tensor,
    top_k: tl.tensor,
    source: tl.tuple,
    rows: tl.tuple,
    penalties: tl.tuple,
    IDS: tl.constexpr,
    CHUNKS: tl.constexpr,
    ALL_CHUNKS: tl.constexpr,
    ROOM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`source` is the row's logits, its number, its slot and its temperature."""
    groups = tl.arange(0, ALL_CHUNKS * (CHUNK // GROUP))
    peaks = tl.load(summaries + groups, groups < CHUNKS * (CHUNK // GROUP), NEVER)
    chosen = best_of(peaks, groups, top_k, scratch, ROOM)[1]
    near = IDS.first + tl.reshape(chosen[:, None] * GROUP + tl.arange(0, GROUP)[None, :], [ROOM * GROUP])
    scores = scores_of(source[0], near, source[1], source[2], source[3], rows, penalties, IDS)
    return best_of(scores, near, top_k, scratch + 2 * ROOM, ROOM)


@triton.jit
def draw_among(
    x: tl.tensor,
    ids: tl.tensor,
    draft: tl.tensor,
    wishes: tl.tuple,
    DRAW: tl.constexpr,
    HAS_MIN_P: tl.constexpr,
    HAS_DRAFTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A token other than the draft, and the draft's log-probability."""
    temperature, top_p, min_p, seed, position = wishes
    best, log_probability = tl.max(x, 0), tl.full((), NEVER, tl.float32)
    if HAS_MIN_P and min_p != 0.0:
        x = tl.where(x < best + tl.log(min_p), NEVER, x)
    if top_p < 1.0:
        x = _nucleus(x, best, top_p)
    if HAS_DRAFTS:
        log_probability = tl.max(tl.where(ids == draft, x, NEVER), 0) - log_sum(x, best, 1.0)
        x = tl.where(ids == draft, NEVER, x)
    winner, at = DRAW(x, ids, seed, position, temperature)
    return tl.where(
        winner > NEVER, tl.sum(tl.where(tl.arange(0, x.shape[0]) == at, ids, 0), 0), 0
    ), log_probability


@triton.jit
def summed_up(
    summaries: tl.tensor,
    source: tl.tuple,
    draft: tl.tensor,
    rows: tl.tuple,
    penalties: tl.tuple,
    IDS: tl.constexpr,
    CHUNKS: tl.constexpr,
    ALL_CHUNKS: tl.constexpr,
) -> tl.tuple:
    """For a row without top-k: the best score with its noise, its token, the log of all mass, and the draft's score."""
    chunks = tl.arange(0, ALL_CHUNKS)
    summary, exists = summaries + chunks * (CHUNK // GROUP), chunks < CHUNKS
    winners = tl.load(summary + WINNER, exists, NEVER)
    token = tl.load(summaries + tl.argmax(winners, 0) * (CHUNK // GROUP) + WINNER_ID).to(tl.int32)
    log_mass, score = tl.zeros((), tl.float32), tl.full((), NEVER, tl.float32)
    if rows.step is not None and source[3] != 0.0:
        tops, masses = tl.load(summary + PEAK, exists, NEVER), tl.load(summary + MASS, exists, 0.0)
        alone = draft + tl.zeros([1], tl.int32)
        score = tl.max(scores_of(source[0], alone, source[1], source[2], source[3], rows, penalties, IDS), 0)
        log_mass = log_sum(tops, tl.max(tops, 0), masses)
    return tl.max(winners, 0), token, log_mass, score


@triton.jit
def judged(
    token: tl.tensor,
    draft: tl.tensor,
    log_probability: tl.tensor,
    row: tl.tensor,
    rows: tl.tuple,
    wishes: tl.tuple,
    fixed_rates: tl.tensor,
    UNIFORM: tl.constexpr,
) -> tl.tensor:
    if rows.step is not None:
        temperature, seed, position = wishes
        luck = UNIFORM(seed, position)
        if fixed_rates is None:
            is_accepted = tl.where(temperature == 0.0, token == draft, log_probability > tl.log(luck))
        else:
            is_accepted = luck < tl.load(fixed_rates + tl.load(rows.step + row), draft >= 0, 0.0)
        token = tl.where(is_accepted & (draft >= 0), -1 - draft, token)
    return token


@triton.jit
def _nucleus(x: tl.tensor, best: tl.tensor, top_p: tl.tensor) -> tl.tensor:
    """A token stays if those that come before it have less than `top_p` of the mass."""
    lanes, weights = tl.arange(0, x.shape[0]), tl.exp(x - best)
    is_before = (x[None, :] > x[:, None]) | ((x[None, :] == x[:, None]) & (lanes[None, :] < lanes[:, None]))
    before = tl.sum(tl.where(is_before, weights[None, :], 0.0), 1)
    return tl.where(before >= top_p * tl.sum(weights, 0), NEVER, x)


@triton.jit
def log_sum(x: tl.tensor, best: tl.tensor, factors: tl.tensor) -> tl.tensor:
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
