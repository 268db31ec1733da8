"""A GDN decoder layer under CUDA graphs, with its linears in each format on our GEMM and on stock's.

python benchmarks/gemms.py [FORMAT ...] [--model 27B] [--tokens 1,8,32]

With DISABLE_MMA_V3=1, a Hopper card runs the portable kernels, as any other card does.
"""

import argparse

from layer import MODELS, layers_of, time_layers
from timing import describe_machine

from radiance_kernels.formats import FORMATS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "formats", nargs="*", metavar="FORMAT", default=list(FORMATS), help=", ".join(FORMATS)
    )
    parser.add_argument("--model", choices=MODELS, default="27B")
    parser.add_argument(
        "--tokens", type=lambda text: list(map(int, text.split(","))), default="1,8,32,256,4096"
    )
    chosen = parser.parse_args()
    print(f"{describe_machine()}\nmicroseconds for a layer at {chosen.tokens} tokens")
    paths = {"ours": lambda matrix: matrix.ours, "stock": lambda matrix: matrix.stock}
    for form in chosen.formats:
        layers = layers_of(form, MODELS[chosen.model])
        counts = [tokens for tokens in chosen.tokens if tokens <= (FORMATS[form].MOST_TOKENS or tokens)]
        for name, choose in paths.items():
            for layer in layers:
                layer.gemms = [choose(matrix) for matrix in layer.matrices]
            print(
                f"{form:12} {name:9}",
                *(f"{time_layers(layers, tokens):9.1f}" for tokens in counts),
                flush=True,
            )


if __name__ == "__main__":
    main()
