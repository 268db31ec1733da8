"""The requests' settings in the card's memory.

vLLM keeps them in the host's, and each of a kernel's programs would then wait for the bus: 15 µs in all for one row.
"""

from typing import Any

import numpy as np
import torch

from radiance_kernels import sampling


class Table:
    def __init__(self, sampler: Any) -> None:
        states, (bias, penalties, *_) = sampler.sampling_states, sampler.logits_processors
        sources = {
            "seed": states.seeds,  # the widest comes first, so that each is aligned
            "temperature": states.temperature,
            "top_k": states.top_k,
            "top_p": states.top_p,
            "min_p": states.min_p,
            "repetition": penalties.repetition_penalty,
            "frequency": penalties.frequency_penalty,
            "presence": penalties.presence_penalty,
            "bias_count": bias.num_logit_bias,
        }
        self._sources, sizes = list(sources.values()), [source.np.nbytes for source in sources.values()]
        self._bytes = penalties.output_bin_counts.new_zeros(sum(sizes), dtype=torch.uint8)
        parts = zip(sources, self._bytes.split(sizes), strict=True)
        columns = {name: part.view(sources[name].dtype) for name, part in parts}
        self.settings = sampling.Settings(*map(columns.pop, sampling.Settings._fields))
        self.penalties = sampling.Penalties(
            **columns,
            in_prompt=penalties.prompt_bin_mask,
            generated=penalties.output_bin_counts,
            bias_ids=bias.logit_bias_token_ids.gpu,
            biases=bias.logit_bias.gpu,
            bias_room=bias.logit_bias.gpu.shape[1],
        )
        self.is_stale = True

    def refresh(self) -> None:
        """Each copy has a buffer of its own, because the card may be a step behind."""
        if self.is_stale:
            staged = torch.empty_like(self._bytes, device="cpu", pin_memory=self._bytes.is_cuda)
            np.concatenate([source.np.view(np.uint8) for source in self._sources], out=staged.numpy())
            self._bytes.copy_(staged, non_blocking=True)
            self.is_stale = False
