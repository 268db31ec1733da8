"""Stand-ins for the two compiled ops that a DFlash drafter calls directly."""

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding


def _rms_norm(out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    """A weight of two dimensions has a row for each index of the first dimension of `x`."""
    normed = torch.nn.functional.rms_norm(x.float(), x.shape[-1:], eps=eps).to(x.dtype)
    out.copy_(normed * weight.view(-1, *[1] * (x.dim() - 2), x.shape[-1]))


def _rotate(positions: Tensor, query: Tensor, key: None, head: int, table: Tensor, is_neox: bool) -> None:
    query.copy_(
        RotaryEmbedding.forward_static(positions, query, key, head, table.shape[1], table, is_neox)[0]
    )


def install() -> None:
    _custom_ops.rms_norm, _custom_ops.rotary_embedding = _rms_norm, _rotate
