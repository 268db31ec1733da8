"""What the kernels are given, and how a logit becomes a score. The order of operations is vLLM's."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

NEVER = tl.constexpr(float("-inf"))  # the score of a token that cannot be drawn


class Settings(NamedTuple):
    """The sampling parameters. Each tensor is indexed by the request's slot."""

    temperature: Tensor  # float32. With 0 the best token is taken.
    top_k: Tensor  # int32. Above `MOST_TOP_K`, the row is not filtered at all.
    top_p: Tensor  # float32
    min_p: Tensor  # float32
    seed: Tensor  # int64


class Penalties(NamedTuple):
    """By slot, like the settings."""

    repetition: Tensor  # float32
    frequency: Tensor
    presence: Tensor
    in_prompt: Tensor  # int32 [slots, vocabulary / 32], a bit for each token
    generated: Tensor  # int32 [slots, vocabulary], how often each token was generated
    # int32: how many `bias_ids` and `biases` are in use. Each costs a little for every logit.
    bias_count: Tensor
    bias_ids: Tensor  # int32 [slots, bias_room]
    biases: Tensor  # float32 [slots, bias_room], added before anything else
    bias_room: int


class Ids(NamedTuple):
    """A row of logits has the tokens from `first` to `end`."""

    first: int
    end: int
    vocabulary: int


class Rows(NamedTuple):
    """Each has a value for every row of logits. With drafts, a request has one row more than it has drafts."""

    slot: Tensor
    position: Tensor
    step: Tensor | None = None  # the row's number within its request
    token: Tensor | None = None  # the row's input, which after step 0 is a draft. A placeholder is -1.


@triton.jit
def scores_of(
    logits: tl.tensor,
    ids: tl.tensor,
    row: tl.tensor,
    slot: tl.tensor,
    temperature: tl.tensor,
    rows: tl.tuple,
    penalties: tl.tuple,
    IDS: tl.constexpr,
) -> tl.tensor:
    """`logits` points to the row. Without `penalties`, the logits are scores already. NaN counts as -inf."""
    live = (ids >= IDS.first) & (ids < IDS.end)
    x = tl.load(logits + (ids - IDS.first), live, NEVER).to(tl.float32)
    if penalties is not None:
        first_bias = slot * penalties.bias_room
        for at in range(tl.load(penalties.bias_count + slot)):
            is_biased = ids == tl.load(penalties.bias_ids + first_bias + at)
            x += tl.where(is_biased, tl.load(penalties.biases + first_bias + at), 0.0)
        repetition = tl.load(penalties.repetition + slot)
        frequency = tl.load(penalties.frequency + slot)
        presence = tl.load(penalties.presence + slot)
        if (repetition != 1.0) | (frequency != 0.0) | (presence != 0.0):
            times = tl.load(penalties.generated + slot * IDS.vocabulary + ids, live, 0)
            if rows.step is not None:  # a row counts only if the drafts before it were accepted
                for back in range(tl.load(rows.step + row)):
                    times += (ids == tl.load(rows.token + row - back)).to(tl.int32)
            if repetition != 1.0:
                words = tl.load(
                    penalties.in_prompt + slot * ((IDS.vocabulary + 31) // 32) + (ids >> 5), live, 0
                )
                factor = tl.where((times > 0) | ((words >> (ids & 31)) & 1 != 0), repetition, 1.0)
                x *= tl.where(x > 0, 1.0 / factor, factor)
            x -= frequency * times.to(tl.float32)
            x -= tl.where(times > 0, presence, 0.0)
        if (temperature != 0.0) & (temperature != 1.0):
            x = x / temperature
    return tl.where(x == x, x, NEVER)


@triton.jit
def draft_of(row: tl.tensor, rows: tl.tuple) -> tl.tensor:
    """The draft that the row judges, or -1. The grid's first axis counts the rows."""
    if rows.step is None:
        draft = tl.full((), -1, tl.int32)
    else:
        has_next = row + 1 < tl.num_programs(0)
        goes_on = tl.load(rows.step + row + 1, has_next, 0) > 0
        draft = tl.load(rows.token + row + 1, goes_on, -1).to(tl.int32)
    return draft
