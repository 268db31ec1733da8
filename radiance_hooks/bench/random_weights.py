"""The load format `radiance_random`: vLLM's dummy weights, scaled so that a wrong kernel shows in the output.

vLLM's own are so small that every token is about as likely as any other, whatever the layers compute.
"""

import math
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from radiance_hooks.bench.presets import LOAD_FORMAT
from radiance_kernels.loading.nvfp4 import E2M1

SKEW = 1.2  # the common direction's size beside a token's own. 8 tokens then choose about 35 experts of 256.
_CHUNK = 2**25  # elements made at once, which bounds the temporary memory
_FP8_SPREAD = 100  # as in a checkpoint, whose largest weight in a block is 448
_NVFP4_SCALE = 128  # of a group, on average
_INT4_CODES = range(1, 16)  # -7 to 7: with -8 the weights would have a mean, which every layer amplifies


class Extension:
    """Naming this as `--worker-extension-cls` makes each worker import the module, and so know the format."""


@register_model_loader(LOAD_FORMAT)
class RandomLoader(DummyModelLoader):
    @torch.no_grad()
    def load_weights(self, model: Any, model_config: Any) -> None:
        for tensor in filter(_is_fp8_experts, model.parameters()):
            tensor.dummy_weight_value = 0  # vLLM's random FP8 codes need a mask as large as the tensor
        super().load_weights(model, model_config)
        layers = model_config.hf_text_config.num_hidden_layers
        for name, module in model.named_modules():
            for field, tensor in module.named_parameters(recurse=False):
                # What the layers add to the residual stream is, in all, about as large as the embedding.
                last = name.endswith(("down_proj", "out_proj", "o_proj")) or field.startswith("w2_")
                _fill(f"{name}.{field}", tensor, module, (layers or 1) ** -0.5 if last else 1)


@torch.no_grad()
def skew(model: Any) -> None:
    """Gives all embeddings a common direction, so that every router prefers some experts."""
    for name, table in model.named_parameters():
        if name.endswith("embed_tokens.weight"):
            common = torch.randn(table.shape[1], generator=torch.Generator().manual_seed(0), device="cpu")
            table.add_(common.to(table), alpha=SKEW).div_(math.hypot(1, SKEW))


def _is_fp8_experts(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 3 and tensor.is_floating_point() and tensor.element_size() == 1


def _input_size(module: Any, field: str, otherwise: int) -> int:
    """The number of terms in each output's sum, over all ranks. Routed experts hold two matrices."""
    if field.startswith("w13_"):
        return module.moe_config.hidden_dim
    if field.startswith("w2_"):
        return module.moe_config.intermediate_size_per_partition * module.moe_config.tp_size
    return getattr(module, "input_size", getattr(module, "embedding_dim", otherwise))


def _fill(name: str, tensor: torch.Tensor, module: Any, gain: float) -> None:
    if tensor.is_meta:
        return
    generator = torch.Generator(tensor.device).manual_seed(zlib.crc32(name.encode()))
    field = name.rpartition(".")[2]
    spread = gain * _input_size(module, field, tensor.shape[-1] if tensor.dim() else 1) ** -0.5
    if field.endswith(("weight_scale", "weight_scale_inv", "weight_scale_2", "scales")):
        _fill_scales(field, tensor, module, spread, generator)
    elif field.endswith("input_scale"):
        tensor.fill_(1 / 32)
    elif field in ("q_scale", "k_scale", "v_scale", "prob_scale"):
        tensor.fill_(-1)  # as if the checkpoint had none, so an FP8 KV cache gets the scale 1
    elif tensor.dtype == torch.int32 and field.endswith(("qweight", "weight_packed")):
        _fill_nibbles(tensor, _INT4_CODES, generator)
    elif field.endswith("weight_zero_point"):
        _fill_nibbles(tensor, range(7, 10), generator)
    elif field.endswith("qzeros"):
        tensor.fill_(0x77777777)  # GPTQ stores each zero point less one
    elif field == "A_log":  # a slow decay, so that the recurrent state counts
        tensor.uniform_(0.02, 0.5, generator=generator).log_()
    elif name.endswith("norm.weight"):  # Gemma's norms add the one themselves
        tensor.fill_(0 if type(module).__name__.startswith(("Gemma", "Qwen3_5")) else 1)
    elif field == "base_kernel":  # DFlash2's convolutions mostly pass a token on as it is
        tensor.normal_(std=0.1, generator=generator)[:, 0] += 1
    elif _is_fp8_experts(tensor):
        largest = torch.finfo(tensor.dtype).max
        for part in _chunks(tensor):
            values = torch.empty_like(part, dtype=torch.float16).normal_(std=_FP8_SPREAD, generator=generator)
            part.copy_(values.clamp_(-largest, largest))
    elif tensor.dim() > 1 and tensor.dtype in (torch.bfloat16, torch.float16, torch.float32):
        # A router gets logits of spread 1 from this, and so chooses all experts about equally often.
        tensor.normal_(std=1 if "embed_tokens" in name else spread, generator=generator)


def _fill_scales(
    field: str, tensor: torch.Tensor, module: Any, spread: float, generator: torch.Generator
) -> None:
    """Gives the matrix the `spread`. Each block, group or channel has its own, so that reading a neighbour's shows."""
    codes = getattr(module, field.partition("weight")[0] + "weight", None)  # INT4's have other names
    if tensor.dtype == torch.uint8:  # MXFP4's exponents
        tensor.fill_(127 + round(math.log2(spread / _root_mean_square(E2M1))))
    elif tensor.element_size() == 1:  # NVFP4's groups
        for part in _chunks(tensor):
            values = torch.empty_like(part, dtype=torch.float16).uniform_(0.5, 1.5, generator=generator)
            part.copy_(values.mul_(_NVFP4_SCALE))
    elif field.endswith("_2"):  # NVFP4's whole matrix
        tensor.fill_(spread / _root_mean_square(E2M1) / _NVFP4_SCALE)
    else:
        if codes is not None and codes.is_floating_point():
            usual = spread / math.sqrt(codes.flatten(0, -2)[:16].float().square().mean())
        else:
            usual = spread / _root_mean_square([code - 8 for code in _INT4_CODES])
        if tensor.dim() > 1:
            tensor.uniform_(0.5 * usual, 1.5 * usual, generator=generator)
        else:
            tensor.fill_(usual)


def _fill_nibbles(tensor: torch.Tensor, codes: range, generator: torch.Generator) -> None:
    for part in _chunks(tensor.view(torch.uint8)):
        high = torch.empty_like(part).random_(codes.start, codes.stop, generator=generator)
        part.random_(codes.start, codes.stop, generator=generator).add_(high, alpha=16)


def _chunks(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    return tensor.split(max(1, _CHUNK // tensor[0].numel()))


def _root_mean_square(levels: Sequence[float]) -> float:
    return math.sqrt(sum(level**2 for level in levels) / len(levels))
