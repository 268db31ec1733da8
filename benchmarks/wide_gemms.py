"""A GDN decoder layer of the 27B under CUDA graphs, with its linears on each GEMM that takes 16-bit activations.

python benchmarks/wide_gemms.py [FORMAT ...]
"""

import copy
import sys

from layer import MODELS, layers_of, time_layers
from matrices import WIDE, Gemm, Matrix
from timing import describe_machine

TOKENS = (1, 8, 32, 256, 4096)


def portable(matrix: Matrix) -> Gemm:
    """What a card other than Hopper runs."""
    gemm = copy.copy(matrix.ours)
    gemm.use_pipeline(())
    return gemm


def main() -> None:
    print(f"{describe_machine()}\nmicroseconds for a layer at {TOKENS} tokens")
    paths = {"Hopper": lambda matrix: matrix.ours, "portable": portable, "stock": lambda matrix: matrix.stock}
    for form in sys.argv[1:] or sorted(WIDE):
        layers = layers_of(form, MODELS["27B"])
        for name, choose in paths.items():
            for layer in layers:
                layer.gemms = [choose(matrix) for matrix in layer.matrices]
            times = "".join(f"{time_layers(layers, tokens):9.0f}" for tokens in TOKENS)
            print(f"{form:12} {name:9} {times}", flush=True)


if __name__ == "__main__":
    main()
