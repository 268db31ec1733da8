"""Perplexity of a real model in MXFP4, with 16-bit activations and with this project's W4A8 maths. No GPU is needed.

    python benchmarks/mxfp4_quality.py [MODEL] [--windows N]

Every linear but the output head is rounded to nearest, with no calibration. W4A8 is computed as the kernels do:
per-token FP8 activations, weights read back from the packed layout, and a float32 sum.
"""

import argparse
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from public_text import texts
from transformers import AutoModelForCausalLM, AutoTokenizer

from radiance_hooks.testing.quantise import quantise_mxfp4
from radiance_kernels.formats import mxfp4
from radiance_kernels.producers.quantise import quantise_reference

WINDOW = 512


def to_mxfp4(weight: torch.Tensor) -> torch.Tensor:
    """Packing raises if a row cannot be folded exactly. It needs a width in whole tiles, so zeros are added."""
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % 128))
    packed = mxfp4.pack(*quantise_mxfp4(padded).values())
    return mxfp4.dequantise(packed)[: len(weight), : weight.shape[1]].float()


def as_bf16(x: torch.Tensor) -> torch.Tensor:
    return x.bfloat16().float()


def as_fp8(x: torch.Tensor) -> torch.Tensor:
    q, scale = quantise_reference(x.flatten(0, -2).bfloat16(), None)
    return (q.float() * scale).view_as(x)


def project(
    weight: torch.Tensor, activation: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor
) -> torch.Tensor:
    return as_bf16(activation(x) @ weight.T)


def perplexity(model: Any, windows: torch.Tensor) -> float:
    return math.exp(sum(model(ids[None], labels=ids[None]).loss.item() for ids in windows) / len(windows))


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="with no biases"
    )
    parser.add_argument("--windows", type=int, default=16, help=f"of {WINDOW} tokens, from each text's start")
    chosen = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(chosen.model, dtype=torch.float32)
    tokenizer, available = AutoTokenizer.from_pretrained(chosen.model), texts()
    samples = {}
    for name in "prose", "code":
        ids = tokenizer(available[name][: 10 * WINDOW * chosen.windows], return_tensors="pt").input_ids[0]
        samples[name] = ids.unfold(0, WINDOW, WINDOW)[: chosen.windows]
    linears = [module for module in model.model.modules() if isinstance(module, torch.nn.Linear)]
    if any(linear.bias is not None for linear in linears):
        parser.error("the model's linears have biases")
    plain = [linear.weight for linear in linears]
    small = list(map(to_mxfp4, plain))
    for label, weights, activation in (
        ("BF16", plain, as_bf16),
        ("W4A16", small, as_bf16),
        ("W4A8", small, as_fp8),
    ):
        for linear, weight in zip(linears, weights, strict=True):
            vars(linear)["forward"] = functools.partial(project, weight, activation)
        print(label, *(f"{name} {perplexity(model, ids):.3f}" for name, ids in samples.items()), flush=True)


if __name__ == "__main__":
    main()
