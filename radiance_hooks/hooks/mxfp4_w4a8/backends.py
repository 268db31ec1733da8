"""Which back end a layer gets."""

from radiance_hooks.linears.mxfp4 import Backend
from radiance_kernels.formats import mxfp4

OPTIONS = ("auto", "triton", "humming")


def choose(option: str, has_humming: bool, weights: mxfp4.Weights, tokens: int) -> tuple[Backend, str | None]:
    """For decode steps of up to `tokens`. Also returns why the back end is the slow one, if it is."""
    if not mxfp4.reads_packed(weights.codes.device):
        return "humming" if option == "humming" else "portable", None
    misfit = mxfp4.unpackable(weights.codes, weights.exponents)
    if misfit and (inexact := mxfp4.unfoldable(weights.codes, weights.exponents)):
        return "portable", inexact  # Humming would round such weights
    if has_humming and option != "triton":
        slower = mxfp4.Mxfp4.PLANS.speed_up(len(weights.codes), weights.depth, tokens) < 1
        if option == "humming" or misfit or slower:
            return "humming", None
    return "portable" if misfit else "hopper", misfit
