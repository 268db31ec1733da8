"""Routed experts on the CPU: vLLM's router and Triton expert GEMMs, with torch in place of the compiled ops."""

import sys
from typing import Any

import torch
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as method
from vllm.model_executor.layers.fused_moe.experts import flashinfer_cutlass_moe, triton_moe
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.oracle import fp8
from vllm.v1.worker.workspace import init_workspace_manager


def _topk_softmax(
    weights: torch.Tensor,
    ids: torch.Tensor,
    token_expert_indices: torch.Tensor,
    logits: torch.Tensor,
    renormalize: bool = False,
    e_score_correction_bias: torch.Tensor | None = None,
    is_padding: torch.Tensor | None = None,
) -> None:
    if e_score_correction_bias is not None:
        raise NotImplementedError("the CPU platform has no biased softmax router")
    # Of equal scores the CUDA kernel takes the lower expert id. `topk` promises no order.
    ranked = logits.float().softmax(-1).sort(descending=True, stable=True)
    top, chosen = (column[:, : ids.shape[1]] for column in ranked)
    weights.copy_(top / top.sum(-1, keepdim=True) if renormalize else top)
    ids.copy_(chosen if is_padding is None else chosen.masked_fill(is_padding[:, None], -1))


def _topk_sqrt_softplus(
    weights: torch.Tensor,
    ids: torch.Tensor,
    token_expert_indices: torch.Tensor,
    logits: torch.Tensor,
    renormalize: bool,
    scale: float,
    bias: torch.Tensor | None,
    tokens: torch.Tensor | None,
    table: torch.Tensor | None,
    is_padding: torch.Tensor | None = None,
    **vision: Any,
) -> None:
    """DeepSeek-V4's router: the bias only selects, and its first layers look experts up by token id."""
    if vision.get("bias_vl") is not None:
        raise NotImplementedError("the CPU platform has no router for image tokens")
    scores = torch.nn.functional.softplus(logits.float()).sqrt()
    ranked = scores if bias is None else scores + bias
    chosen = ranked.topk(ids.shape[1]).indices if table is None else table[tokens].long()
    top = scores.gather(1, chosen)
    weights.copy_(scale * (top / top.sum(-1, keepdim=True) if renormalize else top))
    ids.copy_(chosen if is_padding is None else chosen.masked_fill(is_padding[:, None], -1))


def _local(ids: torch.Tensor, expert_map: torch.Tensor | None) -> torch.Tensor:
    """Under expert parallelism, another rank's expert becomes -1, like padding."""
    return ids if expert_map is None else expert_map[ids].where(ids >= 0, -1)


def _align_blocks(
    ids: torch.Tensor,
    experts: int,
    block: int,
    sorted_ids: torch.Tensor,
    block_experts: torch.Tensor,
    total: torch.Tensor,
    expert_map: torch.Tensor | None = None,
    scatter_idx: torch.Tensor | None = None,
) -> None:
    """Group the token slots by expert, and pad each group to whole blocks."""
    if scatter_idx is not None:
        raise NotImplementedError("the CPU platform does not list the routed rows")
    ids = _local(ids, expert_map)
    sorted_ids.fill_(ids.numel())
    block_experts.fill_(-1)
    used = 0
    for expert in range(experts):
        slots = (ids.flatten() == expert).nonzero()[:, 0]
        blocks = -(-len(slots) // block)
        sorted_ids[used * block :][: len(slots)] = slots
        block_experts[used : used + blocks] = expert
        used += blocks
    total.fill_(used * block)


def _sum_experts(
    x: torch.Tensor,
    out: torch.Tensor,
    ids: torch.Tensor | None = None,
    expert_map: torch.Tensor | None = None,
) -> None:
    if ids is not None:
        x = x.where(_local(ids, expert_map)[..., None] >= 0, 0)
    out.copy_(x.float().sum(1))


def _silu_and_mul(out: torch.Tensor, x: torch.Tensor) -> None:
    gate, up = x.chunk(2, -1)
    out.copy_(torch.nn.functional.silu(gate) * up)


def _silu_and_mul_per_block_quant(
    gate_up: torch.Tensor, group_size: int, quant_dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    from radiance_kernels.producers.quantise import quantise_reference

    gate, up = gate_up.float().chunk(2, -1)
    q, scale = quantise_reference(torch.nn.functional.silu(gate) * up, group_size)
    return q, scale.contiguous()


def _quantise_per_token(out: torch.Tensor, x: torch.Tensor, scale: torch.Tensor, upper_bound: None) -> None:
    from radiance_kernels.producers.quantise import quantise_reference

    for result, value in zip((out, scale), quantise_reference(x, None), strict=True):
        result.copy_(value)


def _flashinfer_experts(
    input: torch.Tensor,
    token_selected_experts: torch.Tensor,
    token_final_scales: torch.Tensor,
    output: torch.Tensor,
    **given: Any,
) -> None:
    """For block FP8. FlashInfer takes up ahead of gate, and all of a rank's experts in a row."""
    from radiance_kernels.formats.block_fp8 import BlockFp8

    weights, total = (
        (given["fc1_expert_weights"], given["fc2_expert_weights"]),
        torch.zeros(input.shape).double(),
    )
    for expert in range(len(weights[0])):
        first, down = (
            BlockFp8(weight[expert], scale[expert]).dequantise()
            for weight, scale in zip(weights, given["quant_scales"], strict=True)
        )
        up, gate = (input.double() @ first.T).chunk(2, 1)
        is_chosen = token_selected_experts == given["ep_rank"] * len(weights[0]) + expert
        total += (
            (torch.nn.functional.silu(gate) * up) @ down.T * (token_final_scales * is_chosen).sum(1, True)
        )
    output.copy_(total)


def replace_everywhere(stock: Any, stand_in: Any) -> None:
    """Each quantisation method imports vLLM's functions by name."""
    function = stock.__name__
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.") and vars(module).get(function) is stock:
            setattr(module, function, stand_in)


def choose_backend(stock: Any, backend: Any, experts: type, **named: tuple[Any, type]) -> None:
    """Makes vLLM's selector `stock` give this answer, unless `--moe-backend` asks for emulation or a `named` one."""

    def select(config: Any, *args: Any, **kwargs: Any) -> Any:
        if config.moe_backend == "emulation":
            return stock(config, *args, **kwargs)
        return named.get(config.moe_backend, (backend, experts))

    replace_everywhere(stock, select)


def _use_large_tiles() -> None:
    """The interpreter's time goes by the number of programs, and hardly by their size."""
    stock = triton_moe.try_get_optimal_moe_config

    def tiles(gate_up_shape: Any, *args: Any, **kwargs: Any) -> Any:
        large = (
            {"BLOCK_SIZE_M": 32, "BLOCK_SIZE_N": 512, "BLOCK_SIZE_K": 128} if gate_up_shape[1] > 128 else {}
        )
        return stock(gate_up_shape, *args, **kwargs) | large

    triton_moe.try_get_optimal_moe_config = tiles


def install() -> None:
    # Triton leaves FP8 weights and scales as they were loaded, as it does on a GPU.
    flashinfer = fp8.Fp8MoeBackend.FLASHINFER_CUTLASS, flashinfer_cutlass_moe.FlashInferExperts
    choose_backend(
        fp8.select_fp8_moe_backend, fp8.Fp8MoeBackend.TRITON, TritonExperts, flashinfer_cutlass=flashinfer
    )
    flashinfer_cutlass_moe.flashinfer_cutlass_fused_moe = _flashinfer_experts
    _use_large_tiles()
    method.select_unquantized_moe_backend = lambda moe_config: (
        method.UnquantizedMoeBackend.TRITON,
        TritonExperts,
    )
    _custom_ops.topk_softmax = _topk_softmax
    _custom_ops.topk_hash_softplus_sqrt = _topk_sqrt_softplus
    _custom_ops.moe_align_block_size = _align_blocks
    _custom_ops.moe_sum = _sum_experts
    _custom_ops.silu_and_mul_per_block_quant = _silu_and_mul_per_block_quant
    vars(torch.ops._C)["dynamic_per_token_scaled_fp8_quant"] = _quantise_per_token
    torch.ops._C.silu_and_mul = _silu_and_mul  # type: ignore[attr-defined]
    init_workspace_manager(torch.device("cpu"))
