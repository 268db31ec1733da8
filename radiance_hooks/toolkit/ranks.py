"""Lets the tensor-parallel ranks decide together. Every rank must make the same calls, or the others wait for ever.

So none of this may be used while a model loads, when a rank may decline, fail or have no hooks at all. The driver
compares its workers before it plans the KV cache. From then on, every rank has the same hooks in force.
"""

import contextlib
from collections.abc import Iterator

import torch

from radiance_hooks.binding import names


class OtherRankFailed(RuntimeError):
    """The rank that failed has an error of its own, which names the cause."""


def least(value: float, replicas: bool = False) -> float:
    """With `replicas`, also over the data-parallel ranks, whose MoE layers exchange tokens in every step."""
    shared = torch.tensor(value, dtype=torch.float64, device="cpu")
    for group in (names.get_tp_group(), *([names.get_dp_group()] if replicas else ())):
        if group.world_size > 1:
            torch.distributed.all_reduce(shared, torch.distributed.ReduceOp.MIN, group.cpu_group)
    return float(shared)


def all_true(condition: bool, replicas: bool = False) -> bool:
    return bool(least(condition, replicas))


def all_equal(value: float) -> bool:
    return least(value) == -least(-value)


@contextlib.contextmanager
def together() -> Iterator[None]:
    """If the block raises on one rank, it raises on all. Its only collective may be this module's `all_reduce`."""
    try:
        yield
    except OtherRankFailed:
        raise
    except Exception:
        all_true(False)  # this answers the question that the other ranks ask next
        raise
    _require_the_others()


def all_reduce(tensor: torch.Tensor) -> torch.Tensor:
    """The sum over the ranks, for use inside `together`."""
    _require_the_others()
    return names.tensor_model_parallel_all_reduce(tensor)


def _require_the_others() -> None:
    if not all_true(True):
        raise OtherRankFailed("it failed on another rank")
