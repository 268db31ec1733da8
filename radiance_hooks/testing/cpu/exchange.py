"""The two collectives with which data-parallel ranks exchange tokens. vLLM's CPU communicator lacks them."""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


def _gather(ranks: Any, own: Any, dim: int = 0, sizes: Any = None) -> Any:
    parts: list[Any] = [None] * ranks.world_size
    is_one = not isinstance(own, list)
    raw = [(each.contiguous().view(torch.uint8), each.dtype) for each in ([own] if is_one else own)]
    torch.distributed.all_gather_object(parts, raw, ranks.cpu_group)
    whole = [torch.cat([data for data, _ in same], dim).view(same[0][1]) for same in zip(*parts, strict=True)]
    return whole[0] if is_one else whole


def _reduce_and_scatter(ranks: Any, whole: Tensor, dim: int = -1, sizes: Any = None) -> Tensor:
    parts = ranks.all_reduce(whole.clone()).split(sizes or whole.shape[dim] // ranks.world_size, dim)
    return parts[ranks.rank_in_group]


def install() -> None:
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _gather, _reduce_and_scatter
