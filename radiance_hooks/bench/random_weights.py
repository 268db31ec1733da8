"""The load format `radiance_random`: vLLM's dummy weights, scaled so that a wrong kernel shows in the output.

vLLM's own are so small that every token is about as likely as any other, whatever the layers compute.
"""

import math
import zlib
from typing import Any

import torch
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from radiance_kernels.loading.nvfp4 import E2M1


class Extension:
    """Naming this as `--worker-extension-cls` makes each worker import the module, and so know the format."""


@register_model_loader("radiance_random")
class RandomLoader(DummyModelLoader):
    @torch.no_grad()
    def load_weights(self, model: Any, model_config: Any) -> None:
        super().load_weights(model, model_config)
        layers = model_config.hf_text_config.num_hidden_layers
        for name, module in model.named_modules():
            # What the layers add to the residual stream is, in all, about as large as the embedding.
            gain = (layers or 1) ** -0.5 if name.endswith(("down_proj", "out_proj", "o_proj")) else 1
            for field, tensor in module.named_parameters(recurse=False):
                _fill(f"{name}.{field}", tensor, module, gain)


def _fill(name: str, tensor: torch.Tensor, module: Any, gain: float) -> None:
    if tensor.is_meta:
        return
    generator = torch.Generator(tensor.device).manual_seed(zlib.crc32(name.encode()))
    if name.endswith(".weight_scale") and tensor.dtype == torch.uint8:
        usual = math.sqrt(sum(level**2 for level in E2M1) / len(E2M1) * module.input_size)
        tensor.fill_(127 + round(math.log2(gain / usual)))
    elif name.endswith((".weight_scale", ".weight_scale_inv")):
        usual = gain / math.sqrt(module.weight[:16].float().square().mean() * module.input_size)
        if tensor.dim() > 1:  # each block or channel has its own, so that reading a neighbour's shows
            tensor.uniform_(0.5 * usual, 1.5 * usual, generator=generator)
        else:
            tensor.fill_(usual)
    elif name.endswith(".input_scale"):
        tensor.fill_(1 / 32)
    elif name.endswith(".A_log"):  # a slow decay, so that the recurrent state counts
        tensor.uniform_(0.02, 0.5, generator=generator).log_()
    elif name.endswith("norm.weight"):  # Gemma's norms add the one themselves
        tensor.fill_(0 if type(module).__name__.startswith(("Gemma", "Qwen3_5")) else 1)
    elif tensor.dim() > 1 and tensor.dtype in (torch.bfloat16, torch.float16, torch.float32):
        spread = (
            1 if "embed_tokens" in name else gain * getattr(module, "input_size", tensor.shape[-1]) ** -0.5
        )
        tensor.normal_(std=spread, generator=generator)
