"""In a worker: the lookup behind the model drafter."""

import itertools
from typing import Any

import torch

import radiance_hooks
from radiance_hooks import KernelError
from radiance_hooks.engine import board
from radiance_hooks.hooks.draft_lookup import HOOK, sizes
from radiance_hooks.toolkit import checks, ranks
from radiance_hooks.toolkit.idle import give_up
from radiance_hooks.toolkit.wrapping import argument
from radiance_kernels.draft.lookup import Contexts, Lookup

_POST_EVERY = 16  # steps
_METRICS = "draft_lookup_drafted_tokens", "draft_lookup_accepted_tokens"


class Drafter:
    """It takes the place of the speculator's `propose`. Where `lookup` is None, further drafts are only padding."""

    def __init__(self, speculator: Any, vllm_config: Any) -> None:
        self.propose, self._speculator, self._sizes = speculator.propose, speculator, sizes.of(vllm_config)
        self._config, self._steps = vllm_config, itertools.count()
        self._lookup: Lookup | None = None

    def start(self, states: Any) -> None:
        """Call it when the drafter is loaded. `states` are the runner's, of its requests."""
        logits, drafters = self._speculator.draft_logits, self._speculator.draft_model_config
        if self._config.watermark_config is not None or (logits and logits.row_mapping is not None):
            radiance_hooks.skipped(
                HOOK, "it does not support watermarks, or sampled drafts under batch sharding"
            )
            return
        try:
            with ranks.together():
                checks.once("the lookup", self._sizes, lambda: _check(self._sizes, states.device))
        except (KernelError, ranks.OtherRankFailed) as error:
            give_up(HOOK, error, layer="drafter")
            return
        self._states = states
        window = getattr(drafters.hf_config, "sliding_window", None) or states.max_model_len
        self._lookup = Lookup(
            self._contexts(), *self._sizes, window, min(states.vocab_size, drafters.get_vocab_size())
        )
        self._counts = torch.zeros(
            2, dtype=torch.int64, device="cpu", pin_memory=states.device.type == "cuda"
        )
        radiance_hooks.fired(HOOK, site="drafter")  # the check at start-up comes before any request

    def __call__(self, input_batch: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        drafted, verified = self._sizes
        if kwargs.get("num_speculative_tokens"):
            kwargs["num_speculative_tokens"] = min(kwargs["num_speculative_tokens"], drafted)
        if self._lookup is None or kwargs.get("dummy_run"):
            return torch.nn.functional.pad(
                self.propose(input_batch, *args, **kwargs), (0, verified - drafted)
            )
        logits, slots = self._speculator.draft_logits, input_batch.idx_mapping
        if logits:
            self._lookup.unmark(logits.values, slots)
        drafts = self.propose(input_batch, *args, **kwargs)
        outcome = argument(args, kwargs, 4, "num_sampled"), argument(args, kwargs, 5, "num_rejected")
        drafts = self._lookup(self._contexts(), slots, drafts, *outcome)
        if logits:
            self._lookup.mark_certain(logits.values, slots)
        if next(self._steps) % _POST_EVERY == 0:  # what the last copy brought, so that nothing waits
            self._counts.copy_(self._lookup.counts, non_blocking=True)
            for name, count in zip(_METRICS, self._counts.tolist(), strict=True):
                board.post("metrics", name, count)
        return drafts

    def _contexts(self) -> Contexts:
        """vLLM moves the prefilled lengths to another buffer in every step."""
        return Contexts(
            self._states.all_token_ids.gpu, self._states.total_len.gpu, self._states.prefill_len.gpu
        )


def _check(widths: sizes.Sizes, device: torch.device) -> None:
    """The context ends as it began, far outside the window, so the copy must replace every draft."""
    tokens = (torch.arange(5020, dtype=torch.int32, device=device) % 5000)[None]
    length, zero = tokens.new_tensor([5020]), tokens.new_zeros(1)
    contexts = Contexts(tokens, length, length)
    lookup = Lookup(contexts, *widths, window=64, vocabulary=5000)
    found = lookup(contexts, zero.long(), tokens[:, : widths.drafted].long(), zero, zero)[0].tolist()
    if found != list(range(20, 20 + widths.verified)):
        raise KernelError(f"it drafted {found}")
