"""The requests' settings in the card's memory.

vLLM keeps them in the host's, and each of a kernel's programs would then wait for the bus: 15 µs in all for one row.
"""

from typing import Any

import numpy as np
import torch

from radiance_kernels import sampling


class Table:
    def __init__(self, sampler: Any) -> None:
        states, penalties = sampler.sampling_states, sampler.penalties_state
        filters = states.seeds, states.temperature, states.top_k, states.top_p, states.min_p
        self._sources = (
            *filters,
            penalties.repetition_penalty,
            penalties.frequency_penalty,
            penalties.presence_penalty,
        )
        sizes = [source.np.nbytes for source in self._sources]
        self._bytes = penalties.output_bin_counts.new_zeros(sum(sizes), dtype=torch.uint8)
        parts = [
            part.view(source.dtype)
            for part, source in zip(self._bytes.split(sizes), self._sources, strict=True)
        ]
        seed, temperature, top_k, top_p, min_p, repetition, frequency, presence = parts
        self.settings = sampling.Settings(temperature, top_k, top_p, min_p, seed)
        self.penalties = sampling.Penalties(
            repetition, frequency, presence, penalties.prompt_bin_mask, penalties.output_bin_counts
        )
        self.is_stale = True

    def refresh(self) -> None:
        """Each copy has a buffer of its own, because the card may be a step behind."""
        if self.is_stale:
            staged = torch.empty_like(self._bytes, device="cpu", pin_memory=self._bytes.is_cuda)
            np.concatenate([source.np.view(np.uint8) for source in self._sources], out=staged.numpy())
            self._bytes.copy_(staged, non_blocking=True)
            self.is_stale = False
