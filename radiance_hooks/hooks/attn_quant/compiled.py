"""The post-load step for compiled attention that `plan` leaves alone."""

import inspect
import re
from typing import Any

import torch

import radiance_hooks
from radiance_hooks import LoadContext
from radiance_hooks.binding import compat, names
from radiance_hooks.engine.errors import Unconcerned
from radiance_hooks.hooks.attn_quant import HOOK, graph, outputs, policy
from radiance_hooks.linears import describe
from radiance_hooks.linears.inputs import NVFP4, STATIC, InputFormat
from radiance_hooks.linears.sites import unfusable
from radiance_hooks.toolkit import passes
from radiance_hooks.toolkit.patterns import replacing


def attention(layer: Any, context: LoadContext) -> str | None:
    block = context.model.get_submodule(context.name.rpartition(".")[0])
    if hasattr(block, "radiance_gate"):
        return Unconcerned("the layer's gate is fused already, so it needs no pattern")
    linears = [child for child in block.children() if isinstance(child, names.RowParallelLinear)]
    if len(linears) != 1:
        return f"{type(block).__name__} has no single output projection"
    quantiser = _quantiser_of(linears[0])
    if isinstance(quantiser, str):
        return quantiser
    if reason := passes.not_compiled(context):
        return reason
    if not _mentions_a_gate(block) and _attention_can_quantise(layer, quantiser.written, context):
        if (reason := policy.vllm_pass_unwanted()) is None:
            _switch_on_vllm_pass(context.vllm_config.compilation_config)
        return reason
    if reason := unfusable(context) or policy.unwanted(quantiser.written):
        return reason
    heads, dtype = (layer.num_heads, layer.head_size_v), context.model_config.dtype
    if quantiser.written.dynamic:
        outputs.check_gate(quantiser.written, heads[0] * heads[1], context)
    device = linears[0].weight.device
    found = [
        pattern for gate in (True, False) for pattern in graph.patterns(quantiser, gate, heads, dtype, device)
    ]
    passes.register(HOOK, "pattern", replacing(*found), settings=[quantiser.written.name, heads])
    return None


def _quantiser_of(linear: Any) -> graph.Quantiser | str:
    """The pattern is traced from the linear's own quantiser, so it follows each release and platform."""
    if describe(linear).input == NVFP4 and hasattr(torch.ops._C, "scaled_fp4_quant"):
        if linear.input_size_per_partition % 64:
            return "o_proj pads its NVFP4 input"
        return graph.nvfp4(tuple(linear.input_global_scale_inv.shape))
    method = compat.method_of(linear)
    ops = [getattr(kernel, "quant_fp8", None) for kernel in vars(method).values()]
    op = next((op for op in ops if isinstance(op, names.QuantFP8)), None)
    if op is None:
        return f"o_proj runs on {type(method).__name__}, which has no FP8 or NVFP4 quantiser to fuse"
    if op.num_token_padding is not None or getattr(linear, "input_scale_ub", None) is not None:
        return "o_proj pads its input or caps its scales"
    quantise = op.forward if op.enabled() else op.forward_native  # a disabled op compiles its own forward
    if op.static and linear.input_scale.numel() == 1:
        return graph.static_fp8(quantise, tuple(linear.input_scale.shape))
    if not op.static and op.group_shape == names.GroupShape.PER_TOKEN:
        return graph.dynamic_fp8(quantise, None)
    plain_groups = op.column_major_scales and not (op.static or op.use_ue8m0 or op.tma_aligned_scales)
    if plain_groups and op.group_shape == names.GroupShape(1, 128):
        return graph.dynamic_fp8(quantise, 128)
    return "o_proj takes neither per-token, static nor column-major 1x128 FP8"


def _mentions_a_gate(block: Any) -> bool:
    """vLLM's pass must be chosen before there is a graph to look at. A wrong guess costs only a fusion."""
    if hasattr(block, "attn_output_gate"):
        return bool(block.attn_output_gate)
    used = inspect.unwrap(type(block).forward).__code__.co_names
    return any(re.search(r"sigmoid|gat(e|ing)|^g_proj", name) for name in used)


def _attention_can_quantise(layer: Any, written: InputFormat, context: LoadContext) -> bool:
    compilation = context.vllm_config.compilation_config
    if written not in (STATIC, NVFP4) or not names.current_platform.is_cuda_alike():
        return False
    # vLLM's pass needs an unsplit graph. Only the target model can choose that, and it rules out piecewise CUDA graphs.
    may_join = not context.is_draft and compilation.cudagraph_mode.name != "PIECEWISE"
    wanted = radiance_hooks.options(HOOK)["vllm_pass"] and (
        may_join or compilation.use_inductor_graph_partition
    )
    return (compilation.pass_config.fuse_attn_quant or wanted) and layer.impl.fused_output_quant_supported(
        written.key
    )


def _switch_on_vllm_pass(compilation: Any) -> None:
    """What `fuse_attn_quant` does at start-up, when the attention back end is not yet known."""
    compilation.pass_config.fuse_attn_quant = True
    if not compilation.use_inductor_graph_partition and compilation.splitting_ops_contain_attention():
        compilation.splitting_ops = None
        compilation.set_splitting_ops_for_attn_fusion()
    passes.register(HOOK, "vllm_pass", graph.quantised_by_attention)
