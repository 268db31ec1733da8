"""vLLM's own random numbers, in the form that our kernels call. They are why a seed gives stock's tokens."""

import triton
import triton.language as tl

from radiance_hooks.binding import names
from radiance_kernels.sampling import Noise

_noised_argmax, _uniform = names.gumbel_noised_argmax, names.tl_rand32


@triton.jit
def draw(
    scores: tl.tensor, ids: tl.tensor, seed: tl.tensor, position: tl.tensor, temperature: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return _noised_argmax(
        scores,
        ids,
        ids >= 0,
        seed,
        position,
        temperature,
        IS_DRAFTING=False,
        USE_FP64=False,
        APPLY_TEMPERATURE=False,
    )


@triton.jit
def uniform(seed: tl.tensor, position: tl.tensor) -> tl.tensor:
    return _uniform(seed, position, includes_zero=False)


NOISE = Noise(draw, uniform)
