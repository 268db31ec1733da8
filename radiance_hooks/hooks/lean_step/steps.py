"""What a model runner keeps from one decode step for the next.

A step is *steady* if it decodes the batch of the step before. A steady step is *quiet* if no request gets a new
cache block for the target or comes near the end of a Mamba block, and each has as many tokens as before.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

import radiance_hooks
from radiance_hooks.binding import names
from radiance_hooks.hooks.lean_step import HOOK
from radiance_hooks.hooks.lean_step.drafting import DraftGraphs
from radiance_hooks.hooks.lean_step.graphs import Replay
from radiance_hooks.hooks.lean_step.head import HeadGraph
from radiance_hooks.hooks.lean_step.metadata import KeptMetadata, keep

# vLLM makes these tensors of a batch anew in every step, so a layer may cache by their identity.
_REACH_LAYERS = ("input_ids", "positions", "is_padding", "query_start_loc", "seq_lens")


class Written(NamedTuple):
    """What the runner's `prepare_attn` and the model state's `prepare_inputs` return."""

    attention: Any
    model_inputs: dict[str, Any]


class Steps:
    """`groups` is None if no step can be quiet. `mamba_block` is 0 if states never move to another block.

    The host counts drafts as accepted until it learns better, so its lengths may be `unsettled_drafts` too long.
    A `plain_sampler` is vLLM's own, and takes one token from each request of the whole batch.
    A KV `connector` is handed the attention metadata in every step.
    `drafters_tables` says for each block table whether only a drafter with metadata of its own reads it.
    """

    def __init__(
        self,
        groups: list[Any] | None,
        mamba_block: int,
        unsettled_drafts: int,
        plain_sampler: bool,
        connector: bool,
        inputs_graph: Replay[Written] | None = None,
        head_graph: HeadGraph | None = None,
        draft_graphs: DraftGraphs | None = None,
        drafters_tables: Sequence[bool] = (),
    ) -> None:
        self.draft_graphs, self._drafters_tables = draft_graphs, drafters_tables
        self.groups, self.mamba_block, self.unsettled_drafts = groups, mamba_block, unsettled_drafts
        self.drafting, self.plain_sampler = unsettled_drafts > 0, plain_sampler
        self.connector, self._inputs_graph, self.head_graph = connector, inputs_graph, head_graph
        self._reported: set[str] = set()
        self.forget()

    def forget(self) -> None:
        """Make the next step take vLLM's route."""
        self.steady = self.quiet = self.finished = False
        self.replays = False  # whether a full CUDA graph runs the step, so that no layer's Python does
        self.sampled_in_graph = False
        self.batch: Any = None
        self.shape: tuple[Any, ...] | None = None
        self.block_tables: tuple[torch.Tensor, ...] | None = None
        self.metadata: KeptMetadata | None = None
        self.counts: tuple[torch.Tensor, torch.Tensor] | None = None  # tokens sampled and rejected
        self.written: Written | None = None  # set if `begin` has written all of the step's inputs
        for graph in self._inputs_graph, self.head_graph, self.draft_graphs:
            if graph is not None:
                graph.forget()

    def begin(self, runner: Any, scheduled: Any, requests: Any, descriptor: Any) -> Any:
        """The batch of a steady step, with its inputs written. For any other step, None."""
        drafts = requests.num_draft_tokens_np
        shape = (
            requests.req_ids,
            requests.num_scheduled_tokens.tobytes(),
            None if drafts is None else drafts.tobytes(),
            requests.num_tokens,  # adaptive verification may verify fewer than were scheduled
            descriptor,
        )
        decodes = not (requests.has_prefill or scheduled.scheduled_new_reqs)  # resumed requests count as new
        if not (decodes and self.finished and shape == self.shape):
            self.forget()
            self.shape = shape if decodes else None
            self.replays = descriptor.cg_mode == names.CUDAGraphMode.FULL
            return None
        self.steady, self.finished, self.written, self.sampled_in_graph = True, False, None, False
        self.batch = self._advanced(runner, scheduled)
        is_uneven = drafts is not None and runner.adaptive_verification and self._share_out_drafts(runner)
        self.quiet = (
            self.groups is not None
            and not is_uneven
            and not any(map(self._are_targets, filter(None, scheduled.scheduled_cached_reqs.new_block_ids)))
            and not scheduled.kv_cache_block_copies
            and not self.near_block_end()
        )
        if self.quiet and self.metadata is not None:
            self.metadata.advance(self.batch)
            # No graph can gather the drafter's block tables, because their lengths change in every step.
            if any(self._drafters_tables):
                self.block_tables = None
                runner.block_tables.gather_block_tables(
                    self.batch.idx_mapping,
                    self.batch.num_reqs_after_padding,
                    num_computed_tokens=runner.req_states.num_computed_tokens.gpu,
                )
        if self.quiet and self.metadata is not None and self.replays and self._inputs_graph:
            self.written = self._inputs_graph(functools.partial(self._write_inputs, runner, self.metadata))
        else:
            self._write_tokens(runner)
        self.report("steady")
        return self.batch

    def near_block_end(self) -> bool:
        """Whether a Mamba block may end between a request's last computed token and its last scheduled one.

        Only then does vLLM move a state before the forward pass, or save one after it.
        """
        if not self.mamba_block:
            return False
        batch, behind = self.batch, self.unsettled_drafts + 1
        earliest = (batch.num_computed_tokens_np - behind) % self.mamba_block
        return max((earliest + batch.num_scheduled_tokens).tolist()) + behind >= self.mamba_block

    def attention_metadata(self, state: Any, batch: Any, build: Callable[[], dict[str, Any]]) -> Any:
        if batch is not self.batch:  # its metadata goes into the same buffers
            self.forget()
        if self.quiet and self.metadata is not None:
            self.report("quiet")
            if self.written is None:
                self.metadata.write(state, batch)
        else:
            by_layer = build()
            if self.shape is not None and self.groups is not None:
                self.metadata = keep(by_layer, self.groups, batch.num_reqs)
            if self.metadata is None:
                return by_layer
        # After a replay the drafter's layers may still run. They get their copy from `seams.forward_context`.
        return self.metadata if self.replays and not self.connector else self.metadata.for_layers()

    def report(self, site: str) -> None:
        if site not in self._reported:
            self._reported.add(site)
            radiance_hooks.fired(HOOK, site=site)

    def _are_targets(self, new_blocks: tuple[list[int], ...]) -> bool:
        return any(ids and not apart for ids, apart in zip(new_blocks, self._drafters_tables, strict=True))

    def _share_out_drafts(self, runner: Any) -> bool:
        """Reallocates the drafts. Returns whether each request's count may have changed, though the total has not."""
        batch = self.batch
        *_, batch.num_admitted_draft_tokens = runner.adaptive_verification.reallocate_drafts(
            batch.idx_mapping
        )
        if batch.num_reqs == 1 or batch.num_draft_tokens in (0, batch.num_draft_tokens_per_req.sum()):
            return False
        rows = batch.num_reqs + batch.num_draft_tokens
        owners, places = names.expand_idx_mapping(
            batch.idx_mapping, rows, batch.cu_num_logits, runner.decode_query_len
        )
        batch.expanded_idx_mapping.copy_(owners)
        batch.expanded_local_pos.copy_(places)
        return True

    def _write_inputs(self, runner: Any, metadata: KeptMetadata) -> Written:
        self._write_tokens(runner)
        attention = runner.prepare_attn(self.batch)
        metadata.write(runner.model_state, self.batch)
        return Written(attention, runner.model_state.prepare_inputs(self.batch, runner.req_states))

    def _write_tokens(self, runner: Any) -> None:
        batch, states, buffers = self.batch, runner.req_states, runner.input_buffers
        names.prepare_pos_seq_lens(
            batch.idx_mapping,
            batch.query_start_loc,
            states.num_computed_tokens.gpu,
            buffers.positions,
            buffers.seq_lens,
        )
        names.combine_sampled_and_draft_tokens(
            buffers.input_ids,
            batch.idx_mapping,
            states.last_sampled_tokens,
            batch.query_start_loc,
            batch.seq_lens,
            states.prefill_len.gpu,
            states.draft_tokens,
            batch.cu_num_logits,
            batch.num_reqs + batch.num_draft_tokens,
        )

    def _advanced(self, runner: Any, scheduled: Any) -> Any:
        """A copy of the last batch, because the output of that step may still read it."""
        batch = self.batch
        computed = runner.req_states.num_computed_tokens_np[batch.idx_mapping_np]
        lengths = np.zeros(batch.num_reqs_after_padding, np.int32)
        lengths[: batch.num_reqs] = computed + batch.num_scheduled_tokens
        unseen = self.replays and self.metadata is not None
        views = {} if unseen else {name: getattr(batch, name).detach() for name in _REACH_LAYERS}
        return dataclasses.replace(
            batch,
            **views,
            num_computed_tokens_np=computed,
            seq_lens_cpu_upper_bound=torch.from_numpy(lengths),
            has_structured_output_reqs=scheduled.has_structured_output_requests,
        )
