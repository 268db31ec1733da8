"""The post-load step. It returns why a layer stays as it is, or merges it."""

from collections.abc import Callable
from typing import Any

import torch

from radiance_hooks import LoadContext, binding
from radiance_hooks.binding import compat, names
from radiance_hooks.hooks.gdn_merge import HOOK, merged
from radiance_hooks.linears import describe
from radiance_hooks.linears.base import Linear
from radiance_hooks.linears.check import check_products
from radiance_hooks.linears.plain import Plain
from radiance_hooks.toolkit import checks, numerics, obstacles
from radiance_hooks.toolkit.addresses import addresses_of
from radiance_hooks.toolkit.auto import unless_forced, why_off_on_this_card
from radiance_kernels.gemm import narrow as kernel

_OBSTACLES = (obstacles.lora, obstacles.offloading, obstacles.batch_invariance)


def merge(gdn: Any, context: LoadContext) -> str | None:
    layers = gdn.in_proj_qkvz, gdn.in_proj_ba
    if reason := obstacles.first(context, *_OBSTACLES):
        return reason
    if names.current_platform.is_cpu() or names.current_platform.is_xpu():
        return "this platform's GDN kernels do not take strided input"
    if any(
        not binding.is_exactly(each, "MergedColumnParallelLinear") or each.bias is not None for each in layers
    ):
        return "a projection is no plain linear without a bias"
    if any(map(compat.is_transformed, layers)):
        return "a projection has an online rotation, so it is no plain linear"
    wide, narrow = map(describe, layers)
    tally = vars(context.model).setdefault("radiance_merge_tally", merged.Tally())
    if wide.can_join(narrow):
        found: Any = _joined(wide, narrow, tally, context)
    elif wide.format == narrow.format:
        return f"the projections are {wide.format}, which cannot be merged exactly"
    else:
        found = _beside(wide, narrow, tally, context)
    if isinstance(found, str):
        return found
    gdn.radiance_merged = found
    gdn.in_proj_qkvz.radiance_result, gdn.in_proj_ba.radiance_result = 0, 1
    tally.layers += 1
    return None


def _joined(wide: Linear, narrow: Linear, tally: merged.Tally, context: LoadContext) -> merged.Merged | str:
    widths = wide.layer.output_size_per_partition, narrow.layer.output_size_per_partition
    if reason := obstacles.shared_weights(context):
        return reason
    parts = (*wide.layer.parameters(), *narrow.layer.parameters())
    has_shrunk = any(part.nbytes < part.untyped_storage().nbytes() for part in parts)
    if has_shrunk and (reason := obstacles.direct_reload(context)):
        return reason
    if _is_partly_kept_in_sleep(context):
        return (
            "a level 2 sleep is to keep only one of the projections, and would discard a merged weight whole"
        )
    if widths[0] % 16:
        return "in_proj_qkvz has a width that is no multiple of 16"
    no_gain = f"merging {wide.format} projections on vLLM's GEMM has no measured gain"
    if reason := (wide.gemm is None and unless_forced(HOOK, no_gain)) or why_off_on_this_card(HOOK):
        return reason
    if has_shrunk:  # in the merged weight, the checkpoint's larger tensor would overwrite its neighbour
        compat.reload_by_layers(context.model)
    both = wide.join(narrow, context)
    _check_columns(wide, lambda x: both(x)[:, : widths[0]], context)
    _check_columns(narrow, lambda x: both(x)[:, widths[0] : sum(widths)], context)
    places = addresses_of(wide.layer, narrow.layer)
    return merged.Merged(wide.format, both, widths, not isinstance(wide, Plain), tally, places)


def _is_partly_kept_in_sleep(context: LoadContext) -> bool:
    wide, narrow = (f"{context.name}.{projection}" for projection in ("in_proj_qkvz", "in_proj_ba"))
    return any(
        len({compat.is_kept_in_sleep(f"{prefix}.{name}", context.model_config) for prefix in (wide, narrow)})
        > 1
        for name, _ in context.model.get_submodule(wide).named_parameters()
    )


def _beside(wide: Linear, narrow: Linear, tally: merged.Tally, context: LoadContext) -> merged.Beside | str:
    mix = f"in_proj_qkvz is {wide.format}, and in_proj_ba is {narrow.format}"
    if not isinstance(narrow, Plain):
        return mix
    if wide.gemm is None:
        return f"{mix}, which needs our GEMM for in_proj_qkvz"
    if compat.is_compiled(context.model):
        return f"{mix}, which is not supported in compiled models"
    if reason := why_off_on_this_card(HOOK):
        return reason
    weight = narrow.layer.weight
    checks.once("the GEMM for in_proj_ba", (weight.shape, weight.dtype), lambda: _check_narrow(weight))
    _check_columns(narrow, lambda x: kernel.narrow_gemm_beside(x.clone, x, weight)[1], context)
    return merged.Beside(f"16-bit beside {wide.format}", wide.gemm, tally)


def _check_columns(
    linear: Linear, result: Callable[[torch.Tensor], torch.Tensor], context: LoadContext
) -> None:
    """Compares the linear's part of the merged result with its own forward pass, which will no longer run."""
    check_products("the merged projections", linear, [lambda x, bias: result(x)], context)


def _check_narrow(like: torch.Tensor) -> None:
    draw, (rows, depth) = numerics.normal(like.device), like.shape
    weight = (draw(rows, depth) * depth**-0.5).to(like.dtype)
    for start in kernel.TOKEN_BUCKETS:
        x = draw(start + 2, depth).to(like.dtype)
        actual = kernel.narrow_gemm_beside(x.clone, x, weight)[1]
        expected = kernel.narrow_gemm_beside_reference(x.clone, x.cpu(), weight.cpu())[1]
        numerics.compare(actual, expected, 0.02, usual=1, axes=(0, 1))
