"""The steps whose graphs hold the GDN layers. Every step of such a size runs this way, whatever its requests."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from radiance_hooks import fired, skipped
from radiance_hooks.binding import names
from radiance_hooks.hooks.prefill_graphs import HOOK
from radiance_hooks.hooks.prefill_graphs.captures import FurtherGraphs
from radiance_hooks.toolkit import ranks
from radiance_hooks.toolkit.gdn import drafted_cursors, parameters_and_cache, plain_cursors, rings_of
from radiance_kernels import gdn as kernels


@dataclasses.dataclass(kw_only=True)
class Step(names.GDNAttentionMetadata):
    """To vLLM's layer it looks like one prefill of all tokens, so that the layer takes the same route every time."""

    slots: kernels.Slots
    seq_lens: Tensor
    chunked: Callable[..., object] | None

    def run(self, gdn: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        fired(HOOK, site="gdn")
        replay = (rings_of(gdn), self._cursors(gdn)) if gdn.use_replayssm else None
        kernels.gdn_mixed(
            core_attn_out, mixed_qkv, b, a, *parameters_and_cache(gdn), self.slots, self.chunked, replay
        )

    def _cursors(self, gdn: Any) -> kernels.Drafted | kernels.Plain:
        if gdn.num_spec:
            return drafted_cursors(gdn)
        if gdn._plans_replayssm_decode:  # a prefill leaves an empty ring
            gdn._replayssm_ring_start.index_fill_(0, self.slots.views["homes"].clamp(min=0).long(), 0)
        return plain_cursors(gdn, self, self.slots.views["replayed"])


class Graphs:
    """Graphs of up to `unbroken` tokens hold the GDN layers."""

    def __init__(
        self,
        vllm_config: Any,
        further: FurtherGraphs | None,
        unbroken: int,
        chunked: Callable[..., object] | None,
    ) -> None:
        self._further, self._unbroken, self._chunked = further, unbroken, chunked
        self._most_requests = min(unbroken, vllm_config.scheduler_config.max_num_seqs)
        self._has_graphs = vllm_config.compilation_config.cudagraph_mode.has_piecewise_cudagraphs()
        self._most_tokens = 0 if self._has_graphs else unbroken
        self.tokens = 0  # the padded size of the step whose metadata is being built, if that step is ours

    def before_capture(self, manager: Any, prepare: Any) -> None:
        """`manager` is the target model's, and `prepare` makes its dummy steps."""
        if not self._has_graphs:
            return
        if not ranks.all_true(manager.use_breakable_cg):
            skipped(HOOK, "vLLM has switched breakable CUDA graphs off")
            return
        sizes = manager.compilation_config.prefill_cudagraph_capture_token_sizes
        if self._further is not None:
            sizes = sizes + self._further.add_to(manager, prepare)
        unbroken = ranks.least(self._unbroken)
        self._most_tokens = max((size for size in sizes if size <= unbroken), default=0)

    def size_if_ours(self, batch: Any, mode: Any, for_capture: bool) -> int:
        """The step's padded size if we run its GDN layers, or else 0.

        vLLM prepares the capture of a breakable graph like a step without a graph.
        """
        if (
            for_capture
            or mode == names.CUDAGraphMode.FULL
            or batch.num_tokens_after_padding > self._most_tokens
        ):
            return 0
        return batch.num_tokens_after_padding if self._has_graphs or batch.has_prefill else 0

    def build(
        self,
        builder: Any,
        common_prefix_len: int,
        common_attn_metadata: Any,
        num_accepted_tokens: Tensor | None = None,
        num_decode_draft_tokens_cpu: Tensor | None = None,
        fast_build: bool = False,
    ) -> Step:
        common, count = common_attn_metadata, common_attn_metadata.num_reqs
        lengths = np.diff(common.query_start_loc_cpu.numpy()[: count + 1])
        drafts = (
            np.full(count, -1) if num_decode_draft_tokens_cpu is None else num_decode_draft_tokens_cpu.numpy()
        )
        # The host's bound on a request's length is exact until it has drafts.
        fresh, drafted = common.seq_lens_cpu_upper_bound.numpy() <= lengths, drafts >= 0
        checkpoint = builder.checkpoint_builder.build(common, list(range(count)))
        offsets = np.array([0] * count if checkpoint is None else checkpoint.offsets) * ~drafted
        slots = self._slots_of(builder)
        slots.schedule.write(kernels.Batch(lengths, fresh, drafted, offsets), num_accepted_tokens)
        counts = 1, self.tokens, 0, 0, 0, 0, self.tokens
        step = Step(
            *counts, checkpoint=checkpoint, slots=slots, seq_lens=common.seq_lens, chunked=self._chunked
        )
        if builder.use_replayssm:
            _add_replay_fields(step, builder, drafted)
        return _with_slots(step, builder, common.block_table_tensor)

    def for_other_group(self, builder: Any, metadata: Step, blk_table: Tensor, slot_mapping: Tensor) -> Step:
        # From 0.36 on, vLLM builds every group's metadata by itself in a step with checkpoints.
        checkpoint = metadata.checkpoint and metadata.checkpoint.regather_state_indices(blk_table)
        slots = self._slots_of(builder)
        slots.schedule.copy_from(metadata.slots.schedule)
        step = dataclasses.replace(metadata, slots=slots)
        step.checkpoint = checkpoint
        return _with_slots(step, builder, blk_table)

    @staticmethod
    def step_of(gdn: Any) -> Step | None:
        layers = names.get_forward_context().attn_metadata
        step = layers.get(gdn.prefix) if isinstance(layers, dict) else None
        return step if isinstance(step, Step) else None

    @staticmethod
    @contextlib.contextmanager
    def without_breaks() -> Iterator[None]:
        """vLLM breaks a graph at its GDN op, unless the graph is a full one."""
        context = names.get_forward_context()
        mode = context.cudagraph_runtime_mode
        if mode == names.CUDAGraphMode.PIECEWISE:
            context.cudagraph_runtime_mode = names.CUDAGraphMode.FULL
        try:
            yield
        finally:
            context.cudagraph_runtime_mode = mode

    def _slots_of(self, builder: Any) -> kernels.Slots:
        """They live as long as the builder, and so as long as the graphs that read them.

        Each group has its own schedule, because the scheduler may give each other checkpoints.
        """
        if not hasattr(builder, "radiance_slots"):
            sizes = self._unbroken, self._most_requests, builder.num_spec + 1, self._chunked is not None
            builder.radiance_slots = kernels.Slots(
                kernels.Schedule(*sizes, builder.device, builder.use_replayssm)
            )
        return builder.radiance_slots


def _add_replay_fields(step: Step, builder: Any, drafted: NDArray[np.bool_]) -> None:
    """The runner commits the drafts of the requests that it finds marked. Without drafts, a layer does the planning."""
    step.spec_sequence_masks_cpu = torch.from_numpy(drafted)
    step.write_pos_d, step.is_flush_d = builder.decode_write_pos_d, builder.decode_is_flush_d
    if (cache := builder.vllm_config.cache_config).enable_prefix_caching:
        # A graph plans for as many requests as the schedule holds, so it gets more of the runner's buffer.
        step.replayssm_seq_lens_d = step.seq_lens.as_strided((step.slots.schedule.requests,), (1,))
        block = builder.kv_cache_spec.block_size
        step.replayssm_align_block_size = names.get_replayssm_align_block_size(cache, block)


def _with_slots(step: Step, builder: Any, block_table: Tensor) -> Step:
    table = getattr(builder, "mamba_aligned_state_indices", None)
    if table is None:
        caching = builder.vllm_config.cache_config.enable_prefix_caching
        table = names.mamba_get_block_table_tensor(
            block_table, step.seq_lens, builder.kv_cache_spec, caching, builder.num_speculative_blocks
        )
    slots = table[: len(step.seq_lens), : builder.num_speculative_blocks + 1].expand(-1, builder.num_spec + 1)
    step.slots.write(slots, step.checkpoint and step.checkpoint.state_indices)
    return step
