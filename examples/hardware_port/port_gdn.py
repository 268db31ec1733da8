"""The port's versions of GDN functions."""

import itertools
from typing import Any

import torch


def chunk_offsets(cu_seqlens: torch.Tensor, chunk_size: int) -> torch.Tensor:
    """Computed on the host, for a device that has no integer prefix sum."""
    chunks = (-(-(end - start) // chunk_size) for start, end in itertools.pairwise(cu_seqlens.tolist()))
    return torch.tensor([0, *itertools.accumulate(chunks)], device=cu_seqlens.device)


class PortLayer:
    """Never instantiated: its methods are set on vLLM's class."""

    def split_ba(self: Any, ba: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Dense copies, for kernels that take no strides."""
        halves = ba.unflatten(-1, (2, -1))[..., self.local_heads()]
        return halves[..., 0, :].contiguous(), halves[..., 1, :].contiguous()

    def local_heads(self: Any) -> slice:
        """This rank's heads within the output of `in_proj_ba`, which some formats do not shard."""
        count = self.num_v_heads // self.tp_size
        first = self.tp_rank * count if self.disable_tp_for_ba_proj else 0
        return slice(first, first + count)
