"""Attention metadata that is reused for several quiet steps.

Its tensors are views of buffers that the runner fills in every step, or they do not change while steps are quiet.
That leaves the longest sequence, FlashAttention's schedule and the number of accepted drafts to be updated.
"""

from typing import Any

import torch

from radiance_hooks import binding
from radiance_hooks.binding import names


def obstacle(groups: list[Any]) -> str | None:
    for group in groups:
        builder = group.get_metadata_builder()
        if not binding.is_exactly(
            builder, "GDNAttentionMetadataBuilder", *binding.group("attention_builders")
        ):
            return f"{type(builder).__name__} is not supported"
    return None


class KeptMetadata:
    def __init__(
        self, by_layer: dict[str, Any], attention: list[tuple[Any, Any]], accepted: list[torch.Tensor]
    ) -> None:
        self._by_layer, self._attention, self._accepted = dict(by_layer), attention, accepted

    def updated(self, model_state: Any, batch: Any) -> dict[str, Any]:
        longest = max(batch.seq_lens_cpu_upper_bound.tolist())
        for builder, metadata in self._attention:
            metadata.max_seq_len = longest
            builder.update_draft_decode_metadata(metadata)
        for accepted in self._accepted:
            torch.index_select(model_state.num_accepted_tokens_gpu, 0, batch.idx_mapping, out=accepted)
        return dict(self._by_layer)


def keep(by_layer: dict[str, Any], groups: list[Any], requests: int) -> KeptMetadata | None:
    """None if a GDN layer runs anything but vLLM's own kind of decode step."""
    attention, accepted = [], {}
    for group in groups:
        builder, metadata = group.get_metadata_builder(), by_layer[group.layer_names[0]]
        if type(builder) is not names.GDNAttentionMetadataBuilder:
            attention.append((builder, metadata))
        elif type(metadata) is not names.GDNAttentionMetadata or metadata.num_prefills:
            return None
        elif (counts := metadata.num_accepted_tokens) is not None:
            accepted[counts.data_ptr()] = counts[:requests]  # groups share one buffer; padding comes last
    return KeptMetadata(by_layer, attention, list(accepted.values()))
