"""A GDN decoder layer under CUDA graphs, with its linears in each format on our two GEMMs and on stock's.

python benchmarks/gemms.py [FORMAT ...] [--model 27B] [--tokens 1,8,32]
"""

import argparse
import copy

from layer import MODELS, layers_of, time_layers
from matrices import Gemm, Matrix
from timing import describe_machine

from radiance_kernels.formats import FORMATS, mxfp4
from radiance_kernels.gemm.bound import BoundGemm


def portable(matrix: Matrix) -> Gemm:
    """What a card other than Hopper runs."""
    if matrix.ours.matrix.NAME == "mxfp4":
        return BoundGemm(mxfp4.Mxfp4(mxfp4.Weights(*matrix.source)))
    gemm = copy.copy(matrix.ours)
    gemm.use_pipeline(())
    return gemm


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
    paths = {"Hopper": lambda matrix: matrix.ours, "portable": portable, "stock": lambda matrix: matrix.stock}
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
