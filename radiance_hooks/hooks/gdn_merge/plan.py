"""The post-load step. It returns why a layer stays as it is, or merges it."""

from collections.abc import Callable
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.kernels.linear.mxfp4.base import MxFp4LinearKernel
from vllm.model_executor.kernels.linear.scaled_mm.cutlass import CutlassFP8ScaledMMLinearKernel
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8DynamicTokenSym
from vllm.platforms import current_platform

from radiance_hooks import LoadContext
from radiance_hooks.hooks.fp8_gemm.plan import try_out
from radiance_hooks.hooks.fp8_gemm.site import FewTokens
from radiance_hooks.hooks.fp8_input import Input
from radiance_hooks.hooks.gdn_merge import HOOK, merged
from radiance_hooks.hooks.mxfp4_w4a8.linear import PARAMETERS, W4A8Linear
from radiance_hooks.hooks.mxfp4_w4a8.warm_up import warm_up
from radiance_hooks.toolkit import compat
from radiance_hooks.toolkit.auto import unless_forced, unmeasured

Linears = tuple[Any, Any]
_MERGEABLE = ("16-bit", "FP8", "MXFP4", "packed MXFP4")


def merge(gdn: Any, context: LoadContext) -> str | None:
    linears = gdn.in_proj_qkvz, gdn.in_proj_ba
    if reason := _model_obstacle(context):
        return reason
    wide, narrow = map(_format_of, linears)
    if wide != narrow:
        return f"in_proj_qkvz is {wide}, and in_proj_ba is {narrow}"
    if wide not in _MERGEABLE:
        return f"the projections are {wide}, which cannot be merged exactly"
    first, second = (linear.output_size_per_partition for linear in linears)
    if first % 16:
        return "in_proj_qkvz has a width that is no multiple of 16"
    on_our_gemm = wide == "packed MXFP4" or _few_tokens(linears[0]) is not None
    if not on_our_gemm and (reason := unless_forced(HOOK, f"{wide} is not measured faster merged")):
        return reason
    if reason := unmeasured(HOOK):
        return reason
    tally = vars(context.model).setdefault("radiance_merge_tally", merged.Tally())
    gdn.radiance_merged = merged.Merged(wide, _join(linears, wide, context), tally)
    gdn.in_proj_qkvz.radiance_columns, gdn.in_proj_ba.radiance_columns = (0, first), (first, first + second)
    gdn._ba_stream = None  # on which 0.35 overlaps the two GEMMs
    tally.layers += 1
    return None


def _model_obstacle(context: LoadContext) -> str | None:
    config = context.vllm_config
    if config.lora_config is not None:
        return "LoRA is enabled, and its adapters wrap each projection"
    if compat.offloads_weights(config):
        return "weights are offloaded, which moves each parameter by itself"
    if hasattr(context.model, "_ckpt_param_names"):
        return "direct weight reload needs each parameter in a storage of its own"
    if config.load_config.load_format in ("ipc_cache", "modelexpress"):
        return "other processes share the parameters' storage"
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set"
    if current_platform.is_cpu() or current_platform.is_xpu():
        return "this platform's GDN kernels do not take strided input"
    return None


def _format_of(linear: Any) -> str:
    if (
        type(linear) is not MergedColumnParallelLinear
        or linear.bias is not None
        or compat.is_transformed(linear)
    ):
        return "no plain linear without a bias"
    if type(linear.quant_method) is UnquantizedLinearMethod:
        return "16-bit"
    if kernel := compat.kernel_of(linear, MxFp4LinearKernel):
        if not isinstance(kernel, W4A8Linear):
            return f"MXFP4 on {type(kernel).__name__}, not on mxfp4_w4a8"
        return {"hopper": "packed MXFP4", "portable": "MXFP4"}.get(
            str(kernel.backend), "MXFP4 in Humming's layout"
        )
    if kernel := compat.kernel_of(linear, CutlassFP8ScaledMMLinearKernel):
        per_row = linear.weight_scale.numel() == linear.weight.shape[1]
        unpadded = linear.weight.shape[0] == linear.input_size_per_partition
        dynamic = kernel.config.activation_quant_key == kFp8DynamicTokenSym
        if per_row and unpadded and dynamic and getattr(linear, "input_scale_ub", None) is None:
            return "FP8"
        return "FP8 without a scale for each row and each token"
    return f"quantised by {type(compat.method_of(linear)).__name__}"


def _few_tokens(linear: Any) -> FewTokens | None:
    """What `fp8_gemm` has left on the linear's kernel."""
    return getattr(compat.kernel_of(linear, CutlassFP8ScaledMMLinearKernel), "radiance_few_tokens", None)


def _join(linears: Linears, kind: str, context: LoadContext) -> Callable[[Input], torch.Tensor]:
    if kind == "16-bit":
        return merged.PlainGemm(merged.share(linears, "weight"), compat.plain_gemm(linears[0]))
    if kind == "FP8":
        kernel = compat.kernel_of(linears[0], CutlassFP8ScaledMMLinearKernel)
        weight = merged.share(linears, "weight", transposed=True)
        scales, few_tokens = merged.share(linears, "weight_scale"), _few_tokens(linears[0])
        if few_tokens is not None:  # the added rows may call for another variant
            try_out(weight.T, scales, None, context.model_config.dtype)
        return merged.Fp8Gemm(weight, scales, kernel.quant_fp8, few_tokens)
    gemm = merged.Mxfp4Gemm(
        *(merged.share(linears, name) for name in PARAMETERS if hasattr(linears[0], name))
    )
    warm_up(gemm.weights, None, len(gemm.codes), context)
    return gemm
