"""Turns the drafter's 16-bit linears into vLLM's per-channel FP8 ones. The target verifies every draft."""

from typing import Any

import torch

import radiance_hooks
import radiance_kernels
from radiance_hooks import LoadContext, binding, noop
from radiance_hooks.binding import compat, names
from radiance_hooks.hooks.draft_head import HOOK
from radiance_hooks.toolkit import obstacles, repacked

SITE = "fp8_linears"
# Not the routers and mixers: they are small, and fused kernels read their weights directly.
_NAMES = ("fc", "fc_embedding", "fc_hidden", "qkv_proj", "o_proj", "gate_up_proj", "down_proj")


def convert(model: Any, context: LoadContext) -> str | None:
    """Returns why no linear was converted, if none was."""
    if context.vllm_config.weight_transfer_config is not None:
        return "weight transfer may send new 16-bit weights to the drafter's linears"
    if reason := obstacles.first(context, obstacles.shared_weights, obstacles.direct_reload):
        return reason
    linears = [layer for name, layer in model.named_modules() if _qualifies(name, layer)]
    if not linears:
        return "the drafter has no 16-bit linear whose sizes are multiples of 16"
    if reason := radiance_kernels.unsupported_reason(linears[0].weight.device):
        return reason

    count = len(linears)

    def report(module: Any, args: Any) -> None:
        radiance_hooks.fired(HOOK, site=SITE, linears=count)

    compat.reload_by_layers(model)  # from 0.36, reloading the target's weights reloads the drafter's too
    for layer in linears:
        _quantise(layer)
        repacked.protect(model, layer, HOOK)
    linears[0].register_forward_pre_hook(report)
    return None


def _qualifies(name: str, layer: Any) -> bool:
    return (
        isinstance(layer, names.LinearBase)
        and name.rpartition(".")[2] in _NAMES
        and binding.is_a(layer.quant_method, "UnquantizedLinearMethod")
        and layer.weight.dtype in (torch.bfloat16, torch.float16)
        and all(size % 16 == 0 for size in layer.weight.shape)
    )


def _quantise(layer: Any) -> None:
    (rows, columns), dtype = layer.weight.shape, layer.weight.dtype
    with names.set_default_torch_dtype(dtype):  # the method takes its output type from it
        method = names.Fp8PtpcOnlineLinearMethod()
    # It picks its kernel while it creates weights. Ours are loaded already, so a stand-in takes those.
    stand_in = torch.nn.Module()
    method.create_weights(
        stand_in, columns, [rows], layer.input_size, layer.output_size, dtype, weight_loader=noop
    )
    layer.logical_widths, layer.orig_dtype, layer.weight_block_size = [rows], dtype, None
    layer.quant_method = method
    method.process_weights_after_loading(layer)
