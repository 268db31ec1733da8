"""Attention metadata that is reused for several quiet steps.

Its tensors are views of buffers that the runner fills in every step, or they do not change while steps are quiet.
That leaves the longest sequence, FlashAttention's schedule and the number of accepted drafts to be updated.

Layers may leave things on their metadata that hold for one step only, so they get a new copy in every step.
"""

import dataclasses
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from radiance_hooks import binding
from radiance_hooks.binding import compat, names
from radiance_hooks.hooks.lean_step import HOOK

# A nested object could carry a layer's changes into the next step.
_COPIED_EXACTLY = frozenset({type(None), bool, int, float, str, Tensor, torch.dtype})


def obstacle(groups: list[Any]) -> str | None:
    for group in groups:
        builder = group.get_metadata_builder()
        if binding.is_exactly(builder, "FlashInferMetadataBuilder"):
            if reason := compat.why_not_since_036(HOOK, "flashinfer_attention"):
                return reason
            if not builder.use_trtllm_decode_attention:
                return "on this card, FlashInfer plans every decode step on the host"
        elif not binding.is_exactly(
            builder, "GDNAttentionMetadataBuilder", *binding.group("attention_builders")
        ):
            return f"{type(builder).__name__} is not supported"
    return None


class KeptMetadata(dict[str, Any]):
    """vLLM's metadata by layer name. The runner may pass it around, but only `for_layers` may reach other code."""

    def __init__(
        self, by_layer: dict[str, Any], attention: list[tuple[Any, Any]], accepted: list[Tensor]
    ) -> None:
        super().__init__(by_layer)
        self._attention, self._accepted = attention, accepted
        self._copy: dict[str, Any] | None = None

    def advance(self, batch: Any) -> None:
        self._copy = None
        longest = max(batch.seq_lens_cpu_upper_bound.tolist())
        for _, metadata in self._attention:
            if hasattr(metadata, "decode"):
                metadata.decode = dataclasses.replace(metadata.decode, max_seq_len=longest)
            else:
                metadata.max_seq_len = longest

    def write(self, model_state: Any, batch: Any) -> None:
        """Updates the metadata on the GPU. It reads the lengths there too, so a CUDA graph can capture it."""
        for builder, metadata in self._attention:
            builder.update_draft_decode_metadata(metadata)
        for accepted in self._accepted:
            torch.index_select(model_state.num_accepted_tokens_gpu, 0, batch.idx_mapping, out=accepted)

    def for_layers(self) -> dict[str, Any]:
        """Copies for this step, over the same memory. Layers that shared a metadata object share its copy."""
        if self._copy is None:
            views: dict[int, Tensor] = {}
            distinct = {id(metadata): metadata for metadata in self.values()}
            copies = {key: _copy_of(metadata, views) for key, metadata in distinct.items()}
            self._copy = {layer: copies[id(metadata)] for layer, metadata in self.items()}
        return self._copy


def keep(by_layer: dict[str, Any], groups: list[Any], requests: int) -> KeptMetadata | None:
    """None if a GDN layer runs anything but vLLM's own kind of decode step, or if a copy could not be exact."""
    attention, accepted = [], {}
    for group in groups:
        builder, metadata = group.get_metadata_builder(), by_layer[group.layer_names[0]]
        if not _can_be_copied(metadata):
            return None
        if type(builder) is not names.GDNAttentionMetadataBuilder:
            attention.append((builder, metadata))
        elif type(metadata) is not names.GDNAttentionMetadata or metadata.num_prefills:
            return None
        elif (counts := metadata.num_accepted_tokens) is not None:
            accepted[counts.data_ptr()] = counts[:requests]  # groups share one buffer; padding comes last
    return KeptMetadata(by_layer, attention, list(accepted.values()))


def _can_be_copied(metadata: Any) -> bool:
    """FlashInfer's has the decoding requests in an object of their own."""
    return all(
        type(value) in _COPIED_EXACTLY
        or isinstance(value, Enum)
        or (_is_nested(value) and _can_be_copied(value))
        for value in _fields(metadata).values()
    )


def _fields(metadata: Any) -> dict[str, Any]:
    if _is_nested(metadata):  # it has `__slots__`, so `vars` would fail
        return {field.name: getattr(metadata, field.name) for field in dataclasses.fields(metadata)}
    return vars(metadata)


def _is_nested(value: Any) -> bool:
    return binding.is_exactly(value, "FlashInferTrtllmAPIDecode")


def _copy_of(metadata: Any, views: dict[int, Tensor]) -> Any:
    """`copy.copy` takes longer, and would leave the tensors the same objects, which some caches use as keys."""
    copy = object.__new__(type(metadata))
    copy.__dict__ = fields = vars(metadata).copy()
    for name, value in fields.items():
        if type(value) is Tensor:
            if id(value) not in views:
                views[id(value)] = value.detach()
            fields[name] = views[id(value)]
        elif name == "decode" and _is_nested(value):
            tensors = {key: held.detach() for key, held in _fields(value).items() if type(held) is Tensor}
            fields[name] = dataclasses.replace(value, **tensors)
    return copy
