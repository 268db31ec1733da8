"""Put the CSF decoder into a loader's weight stream."""

from typing import Any

import radiance_hooks
from radiance_hooks import binding
from radiance_hooks.formats.checkpoint.source import Source, Stream, Weights
from radiance_hooks.toolkit import weight_stream
from radiance_hooks.toolkit.wrapping import Args, Kwargs, Wrapped

HOOK = "csf_scales"

other_loaders = weight_stream.skip_other_loaders(HOOK)


def decode(wrapped: Wrapped, loader: Any, args: Args, kwargs: Kwargs) -> Weights:
    from radiance_hooks.formats.checkpoint.csf import MARK

    weights, source = weight_stream.open_stream(wrapped, loader, args, kwargs)
    if not source.may_hold(MARK):
        radiance_hooks.skipped(HOOK, "the checkpoint has no CSF scales")
        return weights
    return _decoded(weights, source, _native_encodings(weight_stream.load_of(loader).model()))


def _decoded(weights: Weights, source: Source, native: set[str]) -> Stream:
    from radiance_hooks.formats.checkpoint.csf.stream import ScaleDecoder

    decoder = ScaleDecoder(source, weight_stream.triton_device, native)
    yield from weight_stream.explained(decoder(weights), source)
    if decoder.decoded:
        device = str(weight_stream.triton_device() or "cpu")
        radiance_hooks.fired(HOOK, site="decode", matrices=dict(decoder.decoded), device=device)
    elif decoder.passed:
        radiance_hooks.skipped(HOOK, f"vLLM decodes {' and '.join(sorted(decoder.passed))} itself")
    else:
        radiance_hooks.skipped(HOOK, "the files that were read hold no whole CSF scale")


def _native_encodings(model: Any) -> set[str]:
    """vLLM decodes an encoding if it knows it and the model's ModelOpt config declares it."""
    if model is None or not radiance_hooks.options(HOOK)["prefer_vllm"]:
        return set()
    configs = (getattr(module, "quant_config", None) for module in (model, *model.children()))
    config = next(filter(None, configs), None)
    if not binding.is_a(config, "ModelOptQuantConfigBase"):
        return set()
    declared = {
        layer.get("weight_scale_encoding") for layer in getattr(config, "quantized_layers", {}).values()
    }
    declared.add(getattr(config, "weight_scale_encoding", None))
    return {encoding for encoding in binding.find("CSF_SCALE_ENCODINGS") or () if encoding in declared}
