"""The torch twins of the MoE kernels."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from radiance_kernels.moe import routing
from radiance_kernels.moe.block import Routed
from radiance_kernels.moe.plans import AnyExperts
from radiance_kernels.moe.weights import Experts, Router
from radiance_kernels.producers.quantise import GROUP_SIZE, quantise_reference


def moe_block_reference(
    router: Router,
    routed: AnyExperts,
    shared: Experts | None,
    x: Tensor,
    logits: Tensor | None = None,
    padding: Tensor | None = None,
    *,
    quantise: bool = False,
) -> Routed:
    """The torch twin of a call of `MoeBlock`, in float64.

    It rounds only the logits, and with `quantise` the inputs of both GEMMs: see `MoeBlock.quantises`.
    """
    count, wide = len(router.weight), x.double()
    logits = ((wide @ router.all_rows().double().T).to(x.dtype) if logits is None else logits).double()
    below = logits[:, :count] - logits[:, :count].amax(1, keepdim=True)
    ranked = below.where(below > routing.UNDERFLOW.value, -math.inf)
    ids = ranked.argsort(dim=1, descending=True, stable=True)[:, : router.top_k]
    weights = ranked.softmax(1).gather(1, ids)
    weights = (weights / weights.sum(1, keepdim=True) if router.renormalise else weights).nan_to_num(0)

    held = ids - (router.first or 0)
    out = chosen_experts_reference(
        routed, x, held.where(held < routed.shape[0], -1), weights, quantise=quantise
    )
    if shared is not None:
        gate = logits[:, count, None].sigmoid()
        out += chosen_experts_reference(shared, x, torch.zeros_like(ids[:, :1]), gate, quantise=quantise)
    if padding is not None:
        out[padding], ids[padding], weights[padding] = 0, -1, 0
    return Routed(out, ids.int(), weights.float())


def chosen_experts_reference(
    experts: AnyExperts, x: Tensor, ids: Tensor, weights: Tensor, *, quantise: bool = False
) -> Tensor:
    """The torch twin of a call of `ChosenExperts`, in float64."""

    def rounded(rows: Tensor) -> Tensor:
        if not quantise:
            return rows
        codes, scales = quantise_reference(rows, GROUP_SIZE)
        return codes.double() * scales.repeat_interleave(GROUP_SIZE, 1)

    out = torch.zeros_like(x, dtype=torch.float64)
    for expert in ids[ids >= 0].unique().tolist():
        token, rank = (ids == expert).nonzero().T
        (gate, up, down), rows = experts.dense(expert), rounded(x[token].double())
        result = rounded(functional.silu(rows @ gate.T) * (rows @ up.T)) @ down.T
        out.index_add_(0, token, weights[token, rank, None] * result)
    return out
