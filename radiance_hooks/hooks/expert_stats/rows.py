"""Which of the rows that a router sees are this rank's to count. The ranks' shares never overlap."""

from typing import Any, NamedTuple


class Ranks(NamedTuple):
    dp_rank: int
    tp_rank: int
    tp_size: int


class Share(NamedTuple):
    """Rows `start` to `stop` are tokens `first` onwards of this data-parallel rank's batch."""

    start: int
    stop: int
    first: int
    sharded: bool  # other tensor-parallel ranks count the rest of the batch


def share_of(rows: int, context: Any, ranks: Ranks) -> Share | None:
    """None if the rows are not the batch of vLLM's forward `context` in any known arrangement."""
    across = context.dp_metadata
    if across is not None:
        batch = int(across.num_tokens_across_dp_cpu[ranks.dp_rank])
    else:
        batch = context.batch_descriptor.num_tokens if context.batch_descriptor else rows
    pieces = across.local_sizes if across is not None else None
    if pieces and rows == sum(pieces):  # gathered from every data-parallel rank
        start = sum(pieces[: ranks.dp_rank * len(pieces) // len(across.num_tokens_across_dp_cpu)])
    elif rows == batch:
        start = 0
    elif rows == -(-batch // ranks.tp_size):  # sequence parallelism
        return Share(0, rows, ranks.tp_rank * rows, sharded=True)
    else:
        return None
    return Share(start, start + (batch if ranks.tp_rank == 0 else 0), 0, sharded=False)
