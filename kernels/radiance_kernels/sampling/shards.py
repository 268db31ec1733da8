"""With the vocabulary spread over ranks, each rank nominates a few tokens of each row, and all elect the same one.

A nomination is `2 * ROOM` floats: scores and then ids under top-k, or else the four values that `summed_up` gives.
"""

import triton
import triton.language as tl

from radiance_kernels.sampling.pick import best_tokens, draw_among, judged, log_sum, summed_up
from radiance_kernels.sampling.scan import CHUNK, GROUP
from radiance_kernels.sampling.scores import NEVER, draft_of
from radiance_kernels.sampling.selection import best_of


@triton.jit
def nominate(
    nominations: tl.tensor,
    scratch: tl.tensor,
    summaries: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    rows: tl.tuple,
    settings: tl.tuple,
    penalties: tl.tuple,
    IDS: tl.constexpr,
    CHUNKS: tl.constexpr,
    ALL_CHUNKS: tl.constexpr,
    ROOM: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(rows.slot + row).to(tl.int64)
    temperature, top_k = tl.load(settings.temperature + slot), tl.load(settings.top_k + slot)
    source = logits + row * stride, row, slot, temperature
    summaries += row * (CHUNKS * (CHUNK // GROUP))
    nominations += row * (2 * ROOM)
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
        tl.store(nominations + tl.arange(0, ROOM), x)
        tl.store(nominations + ROOM + tl.arange(0, ROOM), ids.to(tl.float32))
    else:
        found = summed_up(summaries, source, draft_of(row, rows), rows, penalties, IDS, CHUNKS, ALL_CHUNKS)
        for at in tl.static_range(4):
            tl.store(nominations + at, found[at].to(tl.float32))


@triton.jit
def elect(
    tokens: tl.tensor,
    scratch: tl.tensor,
    nominations: tl.tensor,
    rows: tl.tuple,
    settings: tl.tuple,
    fixed_rates: tl.tensor,
    DRAW: tl.constexpr,
    UNIFORM: tl.constexpr,
    HAS_MIN_P: tl.constexpr,
    RANKS: tl.constexpr,
    ALL_RANKS: tl.constexpr,
    ROOM: tl.constexpr,
) -> None:
    """`nominations` is [ranks, rows, 2 * ROOM]. Earlier ranks have the lower ids, so ties fall as on one rank."""
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(rows.slot + row).to(tl.int64)
    temperature, top_k = tl.load(settings.temperature + slot), tl.load(settings.top_k + slot)
    top_p, min_p = tl.load(settings.top_p + slot), tl.load(settings.min_p + slot)
    seed, position = tl.load(settings.seed + slot), tl.load(rows.position + row)
    draft, log_probability = draft_of(row, rows), tl.full((), NEVER, tl.float32)
    rank = tl.arange(0, ALL_RANKS)
    each, exists = nominations + (rank * tl.num_programs(0) + row) * (2 * ROOM), rank < RANKS
    if (temperature != 0.0) & (top_k <= ROOM):
        places = each[:, None] + tl.arange(0, ROOM)[None, :]
        scores = tl.load(places, exists[:, None], NEVER).reshape(ALL_RANKS * ROOM)
        named = tl.load(places + ROOM, exists[:, None], -1.0).to(tl.int32).reshape(ALL_RANKS * ROOM)
        x, ids = best_of(scores, named, top_k, scratch + row * (4 * ROOM), ROOM)
        token, log_probability = draw_among(
            x, ids, draft, (temperature, top_p, min_p, seed, position), DRAW, HAS_MIN_P, rows.step is not None
        )
    else:
        first_best = tl.argmax(tl.load(each, exists, NEVER), 0)
        token = tl.sum(tl.load(each + 1, rank == first_best, 0.0), 0).to(tl.int32)
        if rows.step is not None and temperature != 0.0:
            masses = tl.load(each + 2, exists, NEVER)
            masses = tl.where(masses == masses, masses, NEVER)  # NaN on a rank that has nothing to draw
            log_probability = tl.max(tl.load(each + 3, exists, NEVER), 0) - log_sum(
                masses, tl.max(masses, 0), 1.0
            )
    tl.store(
        tokens + row,
        judged(token, draft, log_probability, row, rows, (temperature, seed, position), fixed_rates, UNIFORM),
    )
