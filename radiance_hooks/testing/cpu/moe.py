"""Unquantised MoE on the CPU: vLLM's router and Triton expert GEMMs, with torch in place of five compiled ops."""

from typing import Any

import torch
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as method
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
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
    top, chosen = logits.float().softmax(-1).topk(ids.shape[1])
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
    if expert_map is not None or scatter_idx is not None:
        raise NotImplementedError("the CPU platform has no expert parallelism")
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


def _sum_experts(x: torch.Tensor, out: torch.Tensor, *unused: Any) -> None:
    out.copy_(x.float().sum(1))


def _silu_and_mul(out: torch.Tensor, x: torch.Tensor) -> None:
    gate, up = x.chunk(2, -1)
    out.copy_(torch.nn.functional.silu(gate) * up)


def install() -> None:
    method.select_unquantized_moe_backend = lambda moe_config: (
        method.UnquantizedMoeBackend.TRITON,
        TritonExperts,
    )
    _custom_ops.topk_softmax = _topk_softmax
    _custom_ops.topk_hash_softplus_sqrt = _topk_sqrt_softplus
    _custom_ops.moe_align_block_size = _align_blocks
    _custom_ops.moe_sum = _sum_experts
    torch.ops._C.silu_and_mul = _silu_and_mul  # type: ignore[attr-defined]
    init_workspace_manager(torch.device("cpu"))
