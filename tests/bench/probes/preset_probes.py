"""What the tests of the presets run inside a worker."""

import json
import os
from pathlib import Path

import torch


def _describe(module, field):
    weight = getattr(module, field)
    scale = getattr(module, f"{field}_scale_inv", getattr(module, f"{field}_scale", None))
    factor = 1 if scale is None else scale.float().square().mean().sqrt()
    return {
        "dtype": str(weight.dtype).removeprefix("torch."),
        "spread": float(weight.float().square().mean().sqrt() * factor),
        "scales": 0 if scale is None else scale.unique().numel(),
    }


def _gains(model):
    """How much each linear and the head enlarge a random input, whatever they have made of their weights."""
    gains = {}
    for name, module in model.named_modules():
        if name.endswith(("_proj", "_proj_qkvz", "lm_head")) and "visual" not in name:
            width = getattr(module, "input_size", None) or module.embedding_dim
            gains[name] = float(module.quant_method.apply(module, torch.randn(8, width).bfloat16()).std())
    return gains


@torch.no_grad()
def report_gains(model, context):
    experts = {
        f"{name}.{field}": float(tensor.float().std())
        for name, module in model.named_modules()
        for field, tensor in module.named_parameters(recurse=False)
        if field.startswith(("w13_", "w2_")) and field.endswith(("weight", "weight_packed"))
    }
    methods = {
        name: type(getattr(module, "quant_method", None)).__name__ for name, module in model.named_modules()
    }
    if not context.is_draft:
        found = {"gains": _gains(model), "experts": experts, "methods": methods}
        Path(os.environ["MATRICES"], "gains.json").write_text(json.dumps(found))


@torch.no_grad()
def report_matrices(model, context):
    found = {
        f"{name}.{field}": _describe(module, field)
        for name, module in model.named_modules()
        for field, tensor in module.named_parameters(recurse=False)
        if field in ("weight", "w13_weight", "w2_weight") and tensor.dim() > 1 and not tensor.is_meta
    }
    Path(os.environ["MATRICES"], "draft.json" if context.is_draft else "target.json").write_text(
        json.dumps(found)
    )
