"""The one pass over all logits. Each chunk of a row leaves `CHUNK // GROUP` floats in the row's summary.

For a row with top-k, those are the best score of each group. The k best tokens lie in the k best groups.
Any other row is drawn from here, and a chunk leaves the values at `WINNER`, `WINNER_ID`, `PEAK` and `MASS`.
"""

import triton
import triton.language as tl

from radiance_kernels.sampling.scores import NEVER, draft_of, scores_of

CHUNK, GROUP = tl.constexpr(2048), tl.constexpr(64)
WINNER, WINNER_ID, PEAK, MASS = (tl.constexpr(at) for at in range(4))


@triton.jit
def scan(
    summaries: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    rows: tl.tuple,
    settings: tl.tuple,
    penalties: tl.tuple,
    DRAW: tl.constexpr,
    IDS: tl.constexpr,
    MOST_TOP_K: tl.constexpr,
) -> None:
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    slot = tl.load(rows.slot + row).to(tl.int64)
    temperature, top_k = tl.load(settings.temperature + slot), tl.load(settings.top_k + slot)
    ids = IDS.first + chunk * CHUNK + tl.arange(0, CHUNK)
    x = scores_of(logits + row * stride, ids, row, slot, temperature, rows, penalties, IDS)
    summary = summaries + (row * tl.num_programs(1) + chunk) * (CHUNK // GROUP)
    if (temperature != 0.0) & (top_k <= MOST_TOP_K):
        tl.store(summary + tl.arange(0, CHUNK // GROUP), tl.max(tl.reshape(x, [CHUNK // GROUP, GROUP]), 1))
    else:
        if rows.step is not None and temperature != 0.0:
            peak = tl.max(x, 0)
            tl.store(summary + PEAK, peak)
            tl.store(summary + MASS, tl.sum(tl.where(x > NEVER, tl.exp(x - peak), 0.0), 0))
            x = tl.where(ids == draft_of(row, rows), NEVER, x)  # the draw counts only if that is rejected
        winner, at = DRAW(x, ids, tl.load(settings.seed + slot), tl.load(rows.position + row), temperature)
        tl.store(summary + WINNER, winner)
        tl.store(summary + WINNER_ID, (IDS.first + chunk * CHUNK + at).to(tl.float32))
