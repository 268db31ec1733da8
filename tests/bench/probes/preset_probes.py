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
