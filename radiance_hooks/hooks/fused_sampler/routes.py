"""Which way a step is sampled. Each request asks for a route, and a step takes the longest that any of them needs."""

import enum
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

import radiance_hooks
from radiance_hooks.binding import names
from radiance_hooks.hooks.fused_sampler import HOOK
from radiance_hooks.hooks.fused_sampler.noise import NOISE
from radiance_hooks.hooks.fused_sampler.table import Table
from radiance_kernels import sampling

_MOST_BIASES = 16  # each costs us a little for every logit
_FEW_ROWS = 32  # up to here the launches that we save outweigh any work that we add


class Route(enum.IntEnum):
    FUSED = 0
    PROCESSED = 1  # vLLM's logits processors run first, with the penalties and the temperature
    STOCK = 2


class Step(NamedTuple):
    """The arguments of vLLM's `apply_sampling_params`, which those of `sample` begin with."""

    logits: Tensor
    expanded_idx_mapping: Tensor
    idx_mapping: Tensor
    idx_mapping_np: np.ndarray
    pos: Tensor
    input_ids: Tensor
    expanded_local_pos: Tensor
    seq_lens_upper_bound_np: np.ndarray

    def for_verifying(self, starts: Tensor) -> dict[str, Any]:
        """The arguments of vLLM's `_verify`. `starts` bounds each request's rows."""
        given = self._asdict()
        return {
            "draft_sampled": given.pop("input_ids"),
            "draft_logits": None,
            "cu_num_logits": starts,
            **given,
        }


class Routes:
    """Sends each step to our kernels or to vLLM's. Without `verifies`, steps with drafts go to vLLM."""

    def __init__(self, sampler: Any, verifies: bool) -> None:
        self._sampler, self.verifies, self._table = sampler, verifies, Table(sampler)
        self._by_slot = np.full(sampler.sampling_states.max_num_reqs, Route.STOCK, np.int8)
        self._reports_processed = sampler.logprobs_mode in names.PROCESSED_LOGPROBS_MODES
        self.shard: sampling.Shard | None = None  # while a step's logits are this rank's alone

    def add_request(self, slot: int) -> None:
        sampler, states = self._sampler, self._sampler.sampling_states
        bias, _, bad_words, *custom = sampler.logits_processors
        budget, self._table.is_stale = sampler.thinking_budget_state, True
        if states.masks_logits(slot) and states.top_k.np[slot] > sampling.MOST_TOP_K:
            self._by_slot[slot] = Route.STOCK
        elif sampler.needs_logits_processing[slot] and (
            custom
            or bias.num_logit_bias.np[slot] > _MOST_BIASES
            or bias.num_allowed_token_ids.np[slot]
            or bias.num_stop_token_ids.np[slot]
            or bad_words.num_bad_words.np[slot]
            or (budget.enabled and budget.use_thinking_budget[slot])
        ):
            self._by_slot[slot] = Route.PROCESSED
        else:
            self._by_slot[slot] = Route.FUSED

    def suits_a_graph(self, slots: np.ndarray, has_drafts: bool) -> bool:
        """Whether sampling these requests takes nothing from the host that changes from step to step."""
        is_fused = not self._by_slot[slots].any() and (self.verifies or not has_drafts)
        return is_fused and not self._sampler.get_logprobs_dims(slots)

    def suits_shards(self, slots: np.ndarray, rows: int) -> bool:
        """Whether nothing but our kernels would read the logits of these requests."""
        return self.suits_a_graph(slots, rows > len(slots)) and not self._is_mostly_noise(slots, rows)

    def sample(
        self, *args: Any, return_logprobs: bool = False, **kwargs: Any
    ) -> tuple[Tensor, Tensor] | None:
        """As vLLM's `Sampler.sample`, or None for a step that is stock's. The logits come back unprocessed."""
        step = Step(*args, **kwargs)
        if (inputs := self._inputs(step, "sample")) is None:
            return None
        rows = sampling.Rows(step.expanded_idx_mapping, step.pos)
        return sampling.sample(
            inputs[0], rows, self._table.settings, inputs[1], NOISE, None, self.shard
        ), step.logits

    def verify(
        self,
        rejector: Any,
        logits: Tensor,
        draft_logits: Any,
        draft_sampled: Tensor,
        pos: Tensor,
        cu_num_logits: Tensor,
        idx_mapping: Tensor,
        idx_mapping_np: np.ndarray,
        expanded_idx_mapping: Tensor,
        expanded_local_pos: Tensor,
        seq_lens_upper_bound_np: np.ndarray,
    ) -> tuple[Tensor, Tensor, Tensor] | None:
        """As vLLM's `RejectionSampler._verify`, or None for a step that is left to vLLM."""
        rows = sampling.Rows(expanded_idx_mapping, pos, expanded_local_pos, draft_sampled)
        step = Step(
            logits,
            rows.slot,
            idx_mapping,
            idx_mapping_np,
            pos,
            draft_sampled,
            expanded_local_pos,
            seq_lens_upper_bound_np,
        )
        if not self.verifies or (inputs := self._inputs(step, "verify")) is None:
            return None
        drafts, rates = rejector.num_speculative_steps, rejector.synthetic_conditional_rates
        return logits, *sampling.verify(
            inputs[0], rows, cu_num_logits, drafts, self._table.settings, inputs[1], NOISE, rates, self.shard
        )

    def _route_of(self, step: Step) -> int:
        logits, slots = step.logits, step.idx_mapping_np
        if self.shard is not None:
            return Route.FUSED
        if logits.shape[1] != self._sampler.sampling_states.vocab_size or logits.stride(1) != 1:
            # No graph may hold vLLM's sampler, whose seeds are on the host.
            self._by_slot[slots] = Route.STOCK
        if self._reports_processed and self._sampler.get_logprobs_dims(slots):  # we never write those out
            return Route.STOCK
        if self._is_mostly_noise(slots, len(logits)):
            return Route.STOCK
        return int(self._by_slot[slots].max())

    def _is_mostly_noise(self, slots: np.ndarray, rows: int) -> bool:
        """Whether drawing noise would dominate. We draw it for every draft's row, and vLLM for one row a request."""
        sampler = self._sampler
        return (
            rows > max(_FEW_ROWS, len(slots))
            and sampler.sampling_states.temperature.np[slots].any()
            and not sampler.needs_logits_processing[slots].any()
        )

    def _inputs(self, step: Step, site: str) -> tuple[Tensor, sampling.Penalties | None] | None:
        if (route := self._route_of(step)) == Route.STOCK:
            radiance_hooks.fired(HOOK, site="stock")
            return None
        self._table.refresh()
        if route == Route.PROCESSED:
            radiance_hooks.fired(HOOK, site=f"{site}_processed")
            return self._sampler.apply_sampling_params(*step, skip_top_k_top_p=True), None
        radiance_hooks.fired(HOOK, site=site + "_shards" * (self.shard is not None))
        return step.logits, self._table.penalties
