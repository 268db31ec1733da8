"""vLLM's own sampler outside an engine, with `fused_sampler`'s routes beside it."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from vllm import SamplingParams
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler
from vllm.v1.worker.gpu.states import RequestState

from radiance_hooks.hooks.fused_sampler.routes import Routes, Step

_PROMPT, _GENERATED = 40, 24


class Samplers:
    """There is one request for each of `settings`. Its prompt and its output so far are among the `known` tokens."""

    def __init__(
        self, settings: Sequence[dict[str, Any]], vocabulary: int, drafts: int, known: torch.Tensor
    ) -> None:
        count, device = len(settings), known.device
        states = RequestState(count, 2 * _PROMPT, 512, drafts, vocabulary, device)
        config = SimpleNamespace(speculative_config=None, reasoning_config=None)
        self.sampler = Sampler(config, count, vocabulary, device, states)
        speculation = SimpleNamespace(
            num_speculative_tokens=drafts,
            enable_adaptive_verification=False,
            rejection_sample_method="standard",
            fly_entropy_threshold=0.0,
            fly_entropy_top_k=1,
        )
        self.rejector, self.routes = (
            RejectionSampler(self.sampler, speculation, device),
            Routes(self.sampler, True),
        )
        for name, each in enumerate(settings):
            tokens = known[torch.randint(len(known), (_PROMPT + _GENERATED,))].tolist()
            states.add_request(str(name), _PROMPT, tokens, len(tokens) - 1, max_tokens=8)
            self.sampler.add_request(slot := states.req_id_to_index[str(name)], SamplingParams(**each))
            self.routes.add_request(slot)
        states.apply_staged_writes()
        self.sampler.apply_staged_writes()
        self._slots, self._width = np.array(list(states.req_id_to_index.values())), drafts + 1
        self._starts = self._width * torch.arange(count + 1, dtype=torch.int32, device=device)

    def step(self, logits: torch.Tensor, inputs: torch.Tensor, position: int) -> Step:
        """Each request has a row of `logits` for its last token and for each draft. `inputs` holds those tokens."""
        slots = torch.from_numpy(self._slots).to(logits.device)
        steps = torch.arange(len(logits), device=logits.device) % self._width
        return Step(
            logits=logits,
            expanded_idx_mapping=slots.repeat_interleave(self._width),
            idx_mapping=slots,
            idx_mapping_np=self._slots,
            pos=position + steps,
            input_ids=inputs.int(),
            expanded_local_pos=steps.int(),
            seq_lens_upper_bound_np=np.full(len(slots), position + self._width, np.int32),
        )

    def stock(self, step: Step, draft_logits: Any = None) -> Any:
        if self._width == 1:
            return self.sampler.sample(*step)
        return self.rejector._verify(**self._for_verifying(step, draft_logits))

    def ours(self, step: Step, draft_logits: Any = None) -> Any:
        """None for a step that we leave to stock."""
        if self._width == 1:
            return self.routes.sample(*step)
        return self.routes.verify(self.rejector, **self._for_verifying(step, draft_logits))

    def _for_verifying(self, step: Step, draft_logits: Any) -> dict[str, Any]:
        return step.for_verifying(self._starts) | {"draft_logits": draft_logits}
