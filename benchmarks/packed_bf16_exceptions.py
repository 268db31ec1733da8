"""Packs every matrix of published models, and prints how many weights fall outside their row's window.

    python benchmarks/packed_bf16_exceptions.py [MODEL ...]

A model is a name on Hugging Face with a single `model.safetensors`. Weights in another type are rounded to BF16,
as vLLM does under `--dtype bfloat16`. It needs no card.
"""

import argparse

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from radiance_kernels.formats.packed_bf16 import layout

MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "google/flan-t5-base"


def survey(model: str) -> str:
    matrices, plain, weights, bits, exceptions, spilled, worst = 0, 0, 0, 0, 0, 0, 0.0
    packed_weights, blocks = 0, 0
    for name, stored in load_file(hf_hub_download(model, "model.safetensors")).items():
        # GPT-2 stores [K, N].
        weight = (stored.T if ".c_" in name and stored.dim() == 2 else stored).bfloat16()
        if layout.unpackable(weight):
            continue
        matrices, weights = matrices + 1, weights + weight.numel()
        try:
            packed = layout.pack(weight)
        except layout.TooManyExceptions as error:
            print(f"{name} stays plain: {error}")
            plain, bits = plain + 1, bits + 8 * weight.nbytes
            continue
        if not torch.equal(layout.unpack_reference(packed).view(torch.int16), weight.view(torch.int16)):
            raise ArithmeticError(f"{name} of {model} does not unpack to itself")
        count, last = layout.count_exceptions(packed), packed.parts().headers[..., -1]
        bits, packed_weights = bits + 8 * packed.data.nbytes, packed_weights + weight.numel()
        exceptions, worst = exceptions + count, max(worst, count / weight.numel())
        spilled, blocks = spilled + int((last < 0).sum()), blocks + last.numel()
    shares = f"{exceptions / packed_weights:.3%} | {worst:.3%} | {spilled / blocks:.2%}"
    return f"| {model} | {matrices - plain} of {matrices} | {bits / weights:.2f} | {shares} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    rows = [survey(model) for model in parser.parse_args().models]
    print(
        "| Model | Matrices packed | Bits a weight | Exceptions | In the worst matrix | Blocks with over four |"
    )
    print("|---" * 6 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
