"""Put the table expander into a loader's weight stream."""

import re
from typing import Any

import radiance_hooks
from radiance_hooks.formats.checkpoint import ple
from radiance_hooks.formats.checkpoint.source import Source, Stream, Weights
from radiance_hooks.hooks.ple_table.storage import HOOK, vllm_keeps_packed
from radiance_hooks.toolkit import weight_stream
from radiance_hooks.toolkit.wrapping import Args, Kwargs, Wrapped

NATIVE = "vLLM keeps the NVFP4 table packed"

other_loaders = weight_stream.skip_other_loaders(HOOK)


def expand(wrapped: Wrapped, loader: Any, args: Args, kwargs: Kwargs) -> Weights:
    weights, source = weight_stream.open_stream(wrapped, loader, args, kwargs)
    if not source.may_hold(ple.MARK):
        radiance_hooks.skipped(HOOK, "the checkpoint has no NVFP4 PLE table")
        return weights
    return _expanded(weights, source, weight_stream.load_of(loader).model())


def _expanded(weights: Weights, source: Source, model: Any) -> Stream:
    from radiance_hooks.formats.checkpoint.ple_stream import TableExpander

    reasons = []

    def wanted(table: ple.Table) -> bool:
        if reason := _reason_to_leave(table, model):
            reasons.append(reason)
        return reason is None

    expander = TableExpander(source, weight_stream.triton_device, wanted)
    yield from weight_stream.explained(expander(weights), source)
    if expander.expanded:
        radiance_hooks.fired(
            HOOK, shards=expander.expanded, device=str(weight_stream.triton_device() or "cpu")
        )
    else:
        radiance_hooks.skipped(
            HOOK, reasons[0] if reasons else "no NVFP4 PLE table is among the weights read"
        )


def _reason_to_leave(table: ple.Table, model: Any) -> str | None:
    import torch

    if model is None:  # the stream was asked for by itself
        return NATIVE if vllm_keeps_packed(table.per_shard_scales) else None
    embedding = _embedding_for(table, model)
    if embedding is None:
        return "this model, or this pipeline stage, does not hold the PLE table"
    last = table.shards[-1]
    if table.rows != embedding.org_vocab_size or table.width != embedding.embedding_dim:
        raise last.packed.error(
            f"the table ends here at {table.rows} x {table.width}, but the model needs "
            f"{embedding.org_vocab_size} x {embedding.embedding_dim}: a shard is missing or misshapen"
        )
    if embedding.weight.dtype == torch.uint8:
        if table.per_shard_scales:
            raise last.global_scale.error(
                "vLLM's packed table takes one global scale, not one for each shard. "
                "Set RADIANCE_HOOK_PLE_TABLE__PREFER_VLLM=0 to expand the table instead."
            )
        return NATIVE
    if embedding.weight.element_size() == 1:
        raise last.packed.error(f"it is NVFP4, but the model's config asks for {embedding.weight.dtype}")
    return None


def _embedding_for(table: ple.Table, model: Any) -> Any:
    """Checkpoint and module names agree from the layer's number on."""
    ending = re.sub(r".*(?=layers\.\d)", "", table.name)
    return next((module for name, module in model.named_modules() if name.endswith(ending)), None)
