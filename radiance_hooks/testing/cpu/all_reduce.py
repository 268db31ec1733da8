"""Under tensor parallelism, a full install of vLLM defers its all-reduces into the norms. So does the CPU platform."""

from typing import Any

import torch
import wrapt
from vllm.distributed import tensor_model_parallel_all_reduce

_FUSED_TOKENS = 4  # FlashInfer's kernel takes the smaller steps, and so a test meets both routes


def _all_reduce_and_norm(
    allreduce_in: torch.Tensor,
    residual: torch.Tensor,
    rms_gamma: torch.Tensor,
    rms_eps: float,
    norm_out: torch.Tensor,
    **rest: Any,
) -> None:
    total = tensor_model_parallel_all_reduce(allreduce_in).float() + residual
    allreduce_in.copy_(total)
    norm_out.copy_(torch.rms_norm(total, total.shape[1:], rest["weight_bias"] + rms_gamma.float(), rms_eps))


def _stand_in(module: Any) -> None:
    module.flashinfer_trtllm_fused_allreduce_norm = _all_reduce_and_norm
    if hasattr(module, "_can_use_flashinfer"):
        module._can_use_flashinfer = lambda x, ranks: (len(x) <= _FUSED_TOKENS, _FUSED_TOKENS)


def install() -> None:
    for module in (
        "vllm.model_executor.layers.fused_allreduce_gemma_rms_norm",
        "vllm.models.qwen3_5.nvidia.model",
    ):
        wrapt.register_post_import_hook(_stand_in, module)
